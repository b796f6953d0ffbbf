_target_: planted.BigDLLogits
