_target_: harness.backends.bigdl.BigDL
