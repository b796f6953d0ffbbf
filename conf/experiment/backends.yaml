# @package _global_
# Which backend is fastest here?
measure:
  rounds: 3
hydra:
  sweeper:
    params:
      backend: hf,hf-compiled,deepspeed,bigdl,ipex,fused
