# @package _global_
# Are more ranks better spent on shards (deepspeed) or on replicas (hf)?
measure:
  rounds: 3
hydra:
  sweeper:
    params:
      backend: hf,deepspeed
      ranks: 1,2,4
