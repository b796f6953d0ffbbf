_target_: harness.backends.fused.Fused
quant: int4
