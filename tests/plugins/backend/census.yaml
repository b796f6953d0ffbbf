_target_: planted.Census
