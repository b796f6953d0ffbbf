# @package _global_
# What does each trick buy, and what does it cost in fidelity? Up to fused, each rung adds one to the rung before.
hydra:
  sweeper:
    params:
      backend: hf,hf-compiled,fused-merged,fused-paged,fused-compiled,fused,fused-int8,fused-int4,fused-fp8,fused-fp8-kv
