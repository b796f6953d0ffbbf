#!/usr/bin/env bash
# One cell across the nodes of a Slurm job. From the checkout, with the environment active:
#   sbatch launchers/slurm-nodes.sbatch backend=deepspeed model=llama-3-70b
#SBATCH --job-name=harness
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --exclusive
set -euo pipefail
HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export HEAD NODES=$SLURM_NNODES RANKS_PER_NODE=${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
export PORT=${PORT:-$((20000 + SLURM_JOB_ID % 5000 * 2))}
# shellcheck disable=SC2016  # each node expands its own SLURM_NODEID
exec srun bash -c 'NODE_RANK=$SLURM_NODEID exec launchers/torchrun.sh "$@"' harness "$@"
