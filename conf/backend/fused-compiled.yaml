_target_: harness.backends.fused.Fused
graph: false
