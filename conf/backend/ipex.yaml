_target_: harness.backends.ipex.IPEX
