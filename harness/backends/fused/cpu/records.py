"""How a program is laid out in memory for the machine. Addresses and strides are in bytes."""

import numpy as np

PREPARE, MULTIPLY, STORE, ATTEND = range(4)  # operations
FLOAT32, BFLOAT16, FLOAT16, FP8, INT16 = range(5)  # what inputs are rounded to, and what the cache holds
BLOCK_ROWS, BLOCK_PANELS = 96, 8  # the most that one product task covers
ATTENTION_ROWS = 24  # query heads × tokens in one attention task
LINE = 64  # counters that different threads write lie this far apart


def _record(integers: str, numbers: str = "") -> np.dtype:
    fields = [(name, np.int64) for name in integers.split()] + [(name, np.float32) for name in numbers.split()]
    return np.dtype(fields, align=True)


STEP = _record(
    "operation source source_stride target target_stride rounding tiles tile_rows gain shift"
    " inputs outputs group_size weights panel_bytes scales bias gate add row_steps"  # products
    " keys values table table_width page_size page_bytes item_bytes heads group head_dim window rotary key_gain",
    "epsilon multiplier scaling key_scale value_scale",
)
# One run of a program. Each step has a line of counters for each thread, and one more for its finished tasks.
JOB = _record("steps step_count threads arrived counters scratch scratch_bytes rows positions starts sequences longest")
