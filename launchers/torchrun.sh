#!/usr/bin/env bash
# One cell, or one sweep, across machines with torchrun. Run it on each machine:
#   NODES=2 NODE_RANK=0 HEAD=node0 RANKS_PER_NODE=4 launchers/torchrun.sh backend=deepspeed
# The head must be reachable on PORT and the port after it, and on one more that each worker chooses.
set -euo pipefail
exec torchrun --nnodes "${NODES:-1}" --node-rank "${NODE_RANK:-0}" --nproc-per-node "${RANKS_PER_NODE:-1}" \
    --master-addr "${HEAD:-127.0.0.1}" --master-port "${PORT:-29500}" --module -- harness "$@"
