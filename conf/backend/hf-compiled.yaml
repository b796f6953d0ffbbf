_target_: harness.backends.hf.HF
compile: true
