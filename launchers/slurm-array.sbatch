#!/usr/bin/env bash
# One sweep spread over a job array, into one table on a shared disk. With the environment active:
#   sbatch --array=1-6 launchers/slurm-array.sbatch +experiment=batch-scaling output=results/scaling
# Submit it again to finish whatever a time limit cut short.
#SBATCH --job-name=harness
#SBATCH --array=1-4
#SBATCH --exclusive
set -euo pipefail
part=$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN + 1))
exec harness --multirun "part=$part/$SLURM_ARRAY_TASK_COUNT" resume=true "$@"
