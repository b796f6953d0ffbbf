_target_: planted.Faulty
