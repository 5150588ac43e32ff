#!/bin/bash
# Usage: sbatch --ntasks=N export.sbatch [OPTION]... RECIPE DEST
# Each task writes its share of DEST, which must be on a shared filesystem. Needs no FUSE.
# After a failure, submit it again with the same N: finished shares are not written twice.
#SBATCH --job-name=avgfs-export
set -euo pipefail

: "${2:?usage: export.sbatch [OPTION]... RECIPE DEST}"
destination=${*: -1}

# NFS remembers that a name was absent until its folder is listed again.
inode_of_destination() {
    ls -f -- "$(dirname -- "$destination")" >/dev/null 2>&1 || return 0
    stat --format=%i -- "$destination" 2>/dev/null || true
}

# With --force, that DEST exists does not show that this job wrote it.
replaced=
if [[ " $* " = *" --force "* ]]; then
    replaced=$(inode_of_destination)
fi

# One failed task must not end the others, whose work is kept.
# shellcheck disable=SC2016
srun --label --kill-on-bad-exit=0 --wait=0 ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} \
    sh -c 'exec "$0" export --quiet --part "$SLURM_PROCID/$SLURM_STEP_NUM_TASKS" "$@"' "${AVGFS:-avgfs}" "$@"

written=$(inode_of_destination)
if [ -z "$written" ] || [ "$written" = "$replaced" ]; then
    echo "export.sbatch: the shares did not join; did every task see the same sources and the same folder?" >&2
    exit 1
fi
echo "Wrote $destination"
