#!/bin/bash
# Run a Python script by srun, and again after a failure that a restart can cure: bash restart.sh train.py ...
# The ranks say what has failed, and multinode/cluster/recovery.py decides. docs/restarts.md has the rules.

python=(${MULTINODE_IMAGE:+bash "$(dirname "$0")/container.sh"} python) # inside that image, if one is named
# --export=ALL undoes sbatch --export=NONE, and --disable-status passes on the first Ctrl-C. There is no
# --kill-on-bad-exit: the ranks end each other, and it would fail a job that Slurm is about to requeue.
srun=(srun --export=ALL --disable-status)

nodes="" stopped=""
if [[ ${MULTINODE_SPARE_NODES:=0} =~ [^0-9] ]] || ((10#$MULTINODE_SPARE_NODES >= SLURM_JOB_NUM_NODES)); then
    echo "multinode: MULTINODE_SPARE_NODES must be a number below the job's $SLURM_JOB_NUM_NODES nodes." >&2
    exit 2
elif ((10#$MULTINODE_SPARE_NODES)); then
    nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n "-$MULTINODE_SPARE_NODES" | paste -sd,)
fi

cache=${MULTINODE_CACHE:-~/.cache/multinode}
if ! folder=$(mkdir -p "$cache" && mktemp -d "$(realpath "$cache")/job_$SLURM_JOB_ID.XXXXXX"); then
    echo "multinode: this job cannot restart. Set MULTINODE_CACHE to a folder that all nodes can write to." >&2
    exec "${srun[@]}" "${python[@]}" "$@"
fi
export MULTINODE_RESTART_FOLDER=$folder
unset MULTINODE_RESTART_COUNT MULTINODE_RESTART_RUN
trap 'rm -rf "$folder"' EXIT
trap 'stopped=1' INT # the terminal sends Ctrl-C to srun too
trap 'stopped=1; kill -TERM "$step" 2>/dev/null' TERM HUP
trap 'kill -USR1 "$step" 2>/dev/null' USR1
exec 8<> <(:) # reading this is a sleep that starts no process

while true; do
    options=(${MULTINODE_RESTART_COUNT:+--overlap}) # Slurm may not have seen the last step end
    if [[ -n $nodes ]]; then
        count=$(tr , '\n' <<<"$nodes" | wc -l)
        options+=(--nodes="$count" --nodelist="$nodes")
        options+=(${SLURM_NTASKS:+--ntasks=$((SLURM_NTASKS * count / SLURM_JOB_NUM_NODES))})
        unset SLURM_GPUS # which counts those of all nodes
    fi
    "${srun[@]}" "${options[@]}" "${python[@]}" "$@" <&0 8<&- &
    step=$!
    ( # srun waits for ever for a node that is cut off
        until compgen -G "$folder/failure_*" || ! kill -0 "$step"; do read -r -t 2 -u 8; done
        read -r -t 10 -u 8
        kill -KILL "$step"
    ) &>/dev/null &
    until wait "$step"; status=$? && ! kill -0 "$step"; do :; done 2>/dev/null # a signal ends a wait early
    { kill -KILL $! && wait $!; } 2>/dev/null

    [[ $status == [02] || -n $stopped ]] && exit "$status"
    answer=$("${python[@]}" -m multinode.cluster.recovery "$status" </dev/null)
    [[ -z $answer || -n $stopped ]] && exit "$status"
    { read -r MULTINODE_RESTART_COUNT; read -r changed; IFS= read -r MULTINODE_RESTART_RUN; } <<<"$answer"
    export MULTINODE_RESTART_COUNT MULTINODE_RESTART_RUN
    nodes=${changed:-$nodes}
done
