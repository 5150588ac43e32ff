#!/bin/bash
# Usage: sbatch [--array=0-7] sweep.sbatch SOURCE (--min|--max) --results FILE [OPTION|VIEW]... -- COMMAND [ARG]...
# In an array, each task opens SOURCE (a run folder or a recipe) and evaluates its share of the views.
# The same arguments without --array then gather the shares, evaluate what is missing, and print the ranking.
#SBATCH --job-name=avgfs-sweep
set -euo pipefail

source=${1:?usage: sweep.sbatch SOURCE (--min|--max) --results FILE [OPTION|VIEW]... -- COMMAND [ARG]...}
shift

results='' previous=''
for word; do
    [ "$word" != -- ] || break
    [ "$previous" != --results ] || results=$word
    [[ $word != --results=* ]] || results=${word#--results=}
    previous=$word
done

# Slurm tells a task its index but not the others', so in --array=2,5 none knows its place. Each then takes the first
# free share by making a link, which is atomic on NFS too. A task that is requeued finds its own link again.
claim_share() {
    local claims=${results:?an array needs --results FILE}.shares/${SLURM_ARRAY_JOB_ID:-0} share
    mkdir -p -- "$claims"
    for ((share = 0; share < SLURM_ARRAY_TASK_COUNT; share++)); do
        if ln -sT "$SLURM_ARRAY_TASK_ID" -- "$claims/$share" 2>/dev/null ||
            [ "$(readlink -- "$claims/$share")" = "$SLURM_ARRAY_TASK_ID" ]; then
            echo "$share"
            return
        fi
    done
    echo "sweep.sbatch: cannot claim a share in $claims" >&2
    return 1
}

if [ -z "${SLURM_ARRAY_TASK_ID:-}" ]; then
    [ -z "$results" ] || find "$results.shares" -maxdepth 2 \( -type l -o -type d -empty \) -delete 2>/dev/null || true
elif ((${SLURM_ARRAY_TASK_MAX:?} - ${SLURM_ARRAY_TASK_MIN:?} + 1 == SLURM_ARRAY_TASK_COUNT)); then
    set -- --part "$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN))/$SLURM_ARRAY_TASK_COUNT" "$@"
else
    share=$(claim_share)
    set -- --part "$share/$SLURM_ARRAY_TASK_COUNT" "$@"
fi

exec avgfs-sweep "$source" "$@"
