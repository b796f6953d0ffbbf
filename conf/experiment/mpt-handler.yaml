# @package _global_
# MPT-7B as a model handler runs it: 8-bit, balanced over the GPUs, with whole blocks on each.
defaults:
  - override /model: mpt-7b
  - override /backend: hf-int8
placement:
  device_map: balanced
  no_split: [MPTBlock]
