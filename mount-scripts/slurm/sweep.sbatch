#!/bin/bash
# Usage: sbatch [--array=0-7] sweep.sbatch SOURCE (--min|--max) --results FILE [OPTION|VIEW]... -- COMMAND [ARG]...
# In an array, each task mounts SOURCE (a run folder or a recipe) and evaluates its share of the views.
# The same arguments without --array then gather the shares, evaluate what is missing, and print the ranking.
#SBATCH --job-name=avgfs-sweep
set -euo pipefail

source=${1:?usage: sweep.sbatch SOURCE (--min|--max) --results FILE [OPTION|VIEW]... -- COMMAND [ARG]...}
shift
avgfs=${AVGFS:-avgfs}
if [ -n "${SLURM_ARRAY_TASK_ID:-}" ]; then
    share=$(((SLURM_ARRAY_TASK_ID - ${SLURM_ARRAY_TASK_MIN:-0}) / ${SLURM_ARRAY_TASK_STEP:-1}))
    set -- --part "$share/$SLURM_ARRAY_TASK_COUNT" "$@"
fi

point=$(mktemp -d "${TMPDIR:-/tmp}/avgfs-$SLURM_JOB_ID.XXXXXX")
trap '"$avgfs" unmount --lazy "$point" 2>/dev/null || true; rmdir "$point"' EXIT
"$avgfs" mount -o auto_unmount "$source" "$point"
avgfs-sweep "$point" "$@"
