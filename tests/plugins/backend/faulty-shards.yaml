_target_: planted.FaultyShards
