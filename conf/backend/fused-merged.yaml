_target_: harness.backends.fused.Fused
paged: false
compile: false
graph: false
