_target_: harness.backends.hf.HF
quant: nf4
