_target_: slowed.Slowed
