"""What planning knows about a model without its weights."""

from dataclasses import dataclass


@dataclass
class Geometry:
    parameters: int
    linear_parameters: int
    tied_parameters: int  # of a head that shares the embedding's. It counts as linear, and once in `parameters`.
    vocabulary: int
    window: int | None  # the longest sequence, and the config key that says so
    window_key: str
    cache_width: int  # cached values for one token in one layer
    layer_windows: list[int | None]  # how far back each layer attends; None is all the way
    plain: bool  # a step reads all weights and an ordinary cache, unlike in a mixture of experts
    stop_ids: list[int]
    pad_id: int
    quantization: str | None  # the checkpoint's own

    def cached_values(self, length: float) -> float:
        """How many values the cache holds for one sequence of this length."""
        return self.cache_width * sum(min(length, window or length) for window in self.layer_windows)
