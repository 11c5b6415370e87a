#!/bin/bash
# Run a Python script by srun, and again after a failure that a restart can cure: bash restart.sh train.py ...
# The ranks say what has failed, and multinode/cluster/restart/policy.py decides. docs/restarts.md has the rules.

python=(${MULTINODE_IMAGE:+bash "$(dirname "$0")/container.sh"} python) # inside that image, if one is named
[[ $1 == --python=* ]] && python=("${1#*=}") && shift                      # or else this one, on the host
[[ $1 =~ ^-E?P$ ]] && python+=("$1") # for our other modules too: a script named multinode.py must not hide them
# --export=ALL undoes sbatch --export=NONE, and --disable-status passes on the first Ctrl-C. There is no
# --kill-on-bad-exit: the ranks end each other, and it would fail a job that Slurm is about to requeue.
srun=(srun --export=ALL --disable-status)
# srun answers TERM by killing its ranks, so keep it out of the process group that scancel --full signals.
[[ $ENVIRONMENT == BATCH ]] && srun=(setsid "${srun[@]}")
[[ -t 0 ]] && srun+=(--unbuffered) # or srun would hold back a debugger's prompt, which ends no line
# The warning of the time limit would kill a Python that is still starting. The ranks also ask Slurm the time.
starting=(bash -c 'trap "" USR1; exec "$@"' rank)

nodes="" # those to train on; empty for all
if [[ ${MULTINODE_SPARE_NODES:=0} =~ [^0-9] ]] || ((10#$MULTINODE_SPARE_NODES >= SLURM_JOB_NUM_NODES)); then
    echo "multinode: MULTINODE_SPARE_NODES must be a number below the job's $SLURM_JOB_NUM_NODES nodes." >&2
    exit 2
elif ((10#$MULTINODE_SPARE_NODES)); then
    nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n "-$MULTINODE_SPARE_NODES" | paste -sd,)
fi

unset MULTINODE_RESTART_COUNT MULTINODE_RESTART_RUN MULTINODE_CODE # of a job that has submitted this one
MULTINODE_SECRET=$(head -c 24 /dev/urandom | base64)               # so that no other user can pose as a rank
export MULTINODE_SECRET
cache=${MULTINODE_CACHE:-~/.cache/multinode}
if ! folder=$(mkdir -p "$cache" && mktemp -d "$(realpath "$cache")/job_$SLURM_JOB_ID.XXXXXX"); then
    echo "multinode: this job cannot restart. Set MULTINODE_CACHE to a folder that all nodes can write to." >&2
    exec "${srun[@]}" "${python[@]}" "$@"
fi
export MULTINODE_RESTART_FOLDER=$folder MULTINODE_RESTART_VERSION=0.4 # of the package that this file fits

# Through Slurm, so that they can save. Before rank 0 has named its step, there is nothing to lose.
stop_ranks() { if [[ -s $folder/step ]]; then scancel --signal=TERM "$(<"$folder/step")"; else kill "$pid"; fi; }

stopped=""
trap 'rm -rf "$folder"' EXIT
trap 'stopped=1' INT # the terminal sends Ctrl-C to srun too
trap 'stopped=1; stop_ranks' TERM HUP
trap 'kill -USR1 "$pid"' USR1

while true; do
    options=(${MULTINODE_RESTART_COUNT:+--overlap}) # Slurm may not have seen the last step end
    if [[ -n $nodes ]]; then
        count=$(tr , '\n' <<<"$nodes" | wc -l)
        options+=(--nodes="$count" --nodelist="$nodes")
        options+=(${SLURM_NTASKS:+--ntasks=$((SLURM_NTASKS * count / SLURM_JOB_NUM_NODES))})
        unset SLURM_GPUS # which counts those of all nodes
    fi
    as_started=() # after a restart or a requeue, run the copy of the code that the run has kept
    rm -f "$folder/step"
    ((MULTINODE_RESTART_COUNT + SLURM_RESTART_COUNT)) && as_started=(-m multinode.cluster.restart.code)

    "${srun[@]}" "${options[@]}" "${starting[@]}" "${python[@]}" "${as_started[@]}" "$@" <&0 &
    pid=$!
    # srun waits for ever for a node that is cut off, so end it ten seconds after a rank has reported a failure.
    # A script that has not joined gets 30 s more, to save.
    ticks=0
    while kill -0 "$pid" 2>/dev/null; do
        sleep 0.2
        if compgen -G "$folder/failure_*" >/dev/null && ((++ticks > 50)); then
            if ((ticks > 200)) || grep -qs '"joined": true' "$folder/job.json"; then kill -KILL "$pid"; fi
        fi
    done 2>/dev/null
    wait "$pid"
    status=$?

    [[ $status == [02] || -n $stopped ]] && exit "$status"
    answer=$("${python[@]}" -m multinode.cluster.restart.loop "$status" </dev/null)
    [[ -z $answer || -n $stopped ]] && exit "$status"
    { read -r MULTINODE_RESTART_COUNT; read -r changed; IFS= read -r MULTINODE_RESTART_RUN; } <<<"$answer"
    export MULTINODE_RESTART_COUNT MULTINODE_RESTART_RUN
    nodes=${changed:-$nodes}
done
