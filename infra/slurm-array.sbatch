#!/usr/bin/env bash
# Independent jobs that fill one feature set. Pre-empted ones are requeued and resume.
#
#   sbatch --array=1-8 --gpus=1 infra/slurm-array.sbatch tcga-brca/ --store /shared/brca --encoder uni
#
# The arguments are those of `fs ingest`. Number the array from 1 without gaps. To rerun only some of its
# jobs, set SHARDS to the original count.
#SBATCH --job-name=fs-ingest
#SBATCH --cpus-per-task=16
#SBATCH --mem=48G
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# With exec, Slurm's SIGTERM reaches the command, which then commits the slides that are finished.
exec featurestore ingest "$@" --shard "$SLURM_ARRAY_TASK_ID/${SHARDS:-$SLURM_ARRAY_TASK_COUNT}"
