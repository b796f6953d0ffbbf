_target_: harness.backends.fused.Fused
quant: fp8
fp8_cache: true
