_target_: harness.backends.hf.HF
quant: int8
