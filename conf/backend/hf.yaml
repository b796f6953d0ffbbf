_target_: harness.backends.hf.HF
