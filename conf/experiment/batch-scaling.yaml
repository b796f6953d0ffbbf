# @package _global_
# How do latency and throughput trade as the batch grows?
measure:
  rounds: 3
hydra:
  sweeper:
    params:
      workload.batch_size: 1,2,4,8,16,32
