"""The table's columns. Columns are only ever added, and each addition raises SCHEMA_VERSION."""

import pyarrow as pa

SCHEMA_VERSION = 1

_TEXT, _COUNT, _NUMBER = pa.string(), pa.int64(), pa.float64()

SCHEMA = pa.schema(
    {
        # Identity
        "schema_version": _COUNT,
        "run_id": _TEXT,
        "cell_id": _TEXT,
        "round": _COUNT,
        "label": _TEXT,
        "started_at": pa.timestamp("us", tz="UTC"),
        "status": _TEXT,
        "error_kind": _TEXT,
        "error": _TEXT,
        "warnings": pa.list_(_TEXT),
        # What ran
        "model": _TEXT,
        "revision": _TEXT,
        "weights": _TEXT,
        "parameters": _COUNT,
        "backend": _TEXT,
        "quant": _TEXT,
        "dtype": _TEXT,
        "compute_dtype": _TEXT,
        "device": _TEXT,
        "device_name": _TEXT,
        "ranks": _COUNT,
        "parallel": _TEXT,
        "threads": _COUNT,
        "batch_size": _COUNT,
        "prompt_tokens": _COUNT,
        "new_tokens": _COUNT,
        "sharded_fraction": _NUMBER,
        "quantized_fraction": _NUMBER,
        "placement": _TEXT,
        # Speed
        "latency_s": _NUMBER,
        "ttft_ms": _NUMBER,
        "tpot_ms": _NUMBER,
        "itl_p99_ms": _NUMBER,
        "tokens_per_s": _NUMBER,
        "prefill_tokens_per_s": _NUMBER,
        "decode_tokens_per_s": _NUMBER,
        "bandwidth_gb_s": _NUMBER,
        "load_s": _NUMBER,
        "warmup_s": _NUMBER,
        # Raw samples
        "latencies_s": pa.list_(_NUMBER),
        "ttfts_ms": pa.list_(_NUMBER),
        "token_gaps_ms": pa.list_(_NUMBER),
        "rank_latencies_s": pa.list_(pa.list_(_NUMBER)),
        # Cost
        "weight_bytes": _COUNT,
        "peak_memory_bytes": _COUNT,
        "energy_j_per_token": _NUMBER,
        # Fidelity
        "kl": _NUMBER,
        "kl_max": _NUMBER,
        "top1_agreement": _NUMBER,
        "perplexity": _NUMBER,
        "reference_perplexity": _NUMBER,
        "reference": _TEXT,
        # Outputs
        "prompts": pa.list_(_TEXT),
        "prompt_lengths": pa.list_(_COUNT),
        "outputs": pa.list_(_TEXT),
        "output_ids": pa.list_(pa.list_(_COUNT)),
        "capture": _TEXT,
        "profile": _TEXT,
        "log": _TEXT,
        # Context
        "config": _TEXT,
        "environment": _TEXT,
        "command": _TEXT,
    }
)
