# Keys, types and defaults come from harness/config.py. `harness --help` lists them.
defaults:
  - harness_schema
  - backend: hf
  - model: smollm2-135m
  - workload: default
  - capture: none
  - _self_
