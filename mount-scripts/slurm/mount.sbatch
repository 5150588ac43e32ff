#!/bin/bash
# Usage: sbatch --nodes=N mount.sbatch RECIPE COMMAND [ARG]...
# Mounts RECIPE at the same path on every node, runs COMMAND once (it may be srun), and unmounts.
# In COMMAND, {} and $AVGFS_VIEW are the path to load. $AVGFS_MOUNT is the mount point.
#SBATCH --job-name=avgfs-mount
set -euo pipefail

recipe=${1:?usage: mount.sbatch RECIPE COMMAND [ARG]...}
: "${2:?usage: mount.sbatch RECIPE COMMAND [ARG]...}"
shift
avgfs=${AVGFS:-avgfs}
point=$(mktemp -u "${TMPDIR:-/tmp}/avgfs-$SLURM_JOB_ID.XXXXXX")
on_each_node=(srun --overlap --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1)

# Slurm kills what a step leaves behind, so the daemons stay in the foreground of a step of their own.
# The shell outlasts the SIGTERM of a cancelled job, to clear a daemon that was killed and remove the folder.
# shellcheck disable=SC2016
"${on_each_node[@]}" --kill-on-bad-exit --cpu-bind=none --job-name=avgfs \
    sh -c 'trap : TERM; mkdir -m 700 "$3" || exit
        "$1" mount -f -o auto_unmount "$2" "$3"; s=$?
        "$1" unmount --lazy "$3" 2>/dev/null; rmdir "$3"; exit $s' \
    sh "$avgfs" "$recipe" "$point" </dev/null &
daemons=$!

until "${on_each_node[@]}" test -e "$point/.avgfs/stats.json" 2>/dev/null; do
    if ! kill -0 "$daemons" 2>/dev/null; then
        echo "mount.sbatch: cannot mount $recipe on every node" >&2
        exit 1
    fi
    sleep 1
done
trap '"${on_each_node[@]}" "$avgfs" unmount --lazy "$point"' EXIT

export AVGFS_MOUNT=$point AVGFS_VIEW=$point
shown=("$point"/*)
if [[ ${#shown[@]} = 1 && ${shown[0]} = "$point"/averaged.* ]]; then
    AVGFS_VIEW=${shown[0]}
fi
"${@//'{}'/"$AVGFS_VIEW"}"
