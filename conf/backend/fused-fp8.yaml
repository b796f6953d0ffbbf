_target_: harness.backends.fused.Fused
quant: fp8
