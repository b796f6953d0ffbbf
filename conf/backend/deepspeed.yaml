_target_: harness.backends.deepspeed.DeepSpeed
