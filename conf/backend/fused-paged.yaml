_target_: harness.backends.fused.Fused
compile: false
graph: false
