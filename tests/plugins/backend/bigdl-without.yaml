_target_: planted.BigDLWithout
