# @package _global_
# What does each dtype cost, in speed and in fidelity?
measure:
  rounds: 3
hydra:
  sweeper:
    params:
      dtype: float32,bfloat16,float16
