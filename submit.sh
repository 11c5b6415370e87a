#!/bin/bash
#SBATCH --time=01:00:00
#SBATCH --partition=gpu_a100
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=4  # one process per GPU
#SBATCH --cpus-per-task=16   # 18 would not fit the 64 cores of a gpu_h100 node
#SBATCH --signal=USR1@180    # three minutes before the limit: requeue a script that can resume
#SBATCH --requeue
#SBATCH --open-mode=append   # without this, a requeue wipes the log

# For any script that works under torchrun: sbatch [Slurm's options] submit.sh train.py [its arguments]
# Inside salloc: bash submit.sh train.py [its arguments]
set -eo pipefail

script=${MULTINODE_SBATCH_FILE:-$0} # the file of `multinode new --submit` hands over to this one
if [[ $script == */slurm_script ]]; then # sbatch runs a copy of that file, so ask Slurm where the real one is
    script=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p' | sed -n 1p)
fi
multinode_project=$(realpath "$(dirname "${script%" $*"}")") multinode_launcher=${MULTINODE_LAUNCHER:-}
here=${MULTINODE_SBATCH_FILE:+$(dirname "$0")}
here=${here:-$multinode_project}
unset MULTINODE_SBATCH_FILE MULTINODE_LAUNCHER

# If cores were asked for by the GPU, start a task for each GPU, as a script that reads Slurm's variables expects.
# SLURM_NTASKS cannot tell whether this job has asked for tasks, since it may be that of the submitting job.
if [[ $SLURM_CPUS_PER_GPU && $SLURM_GPUS_ON_NODE && -z $SLURM_GPUS ]] &&
    [[ $(scontrol show job "$SLURM_JOB_ID") == *" NumTasks=$SLURM_JOB_NUM_NODES "*"NtasksPerN:B:S:C=0:"* ]]; then
    export SLURM_NTASKS_PER_NODE=$SLURM_GPUS_ON_NODE SLURM_NTASKS=$((SLURM_GPUS_ON_NODE * SLURM_JOB_NUM_NODES))
    export SLURM_CPUS_PER_TASK=$SLURM_CPUS_PER_GPU
    unset SLURM_CPUS_PER_GPU
fi
source "$here/configs/site.sh" # modules and network settings; it sets multinode_python, which runs the script

if [[ -z $SLURM_JOB_ID ]]; then
    echo "This is not a Slurm job. Use sbatch or salloc." >&2
    exit 2
elif (($# == 0)); then
    echo "Name the script to run, as in: sbatch submit.sh train.py" >&2
    exit 2
fi

unset RANK LOCAL_RANK MULTINODE_NODE_RANKS "${!TORCHELASTIC_@}" # of a script that has submitted this job

# The rendezvous. Each job has its own port, below those that Linux hands out.
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export MULTINODE_RANK_PER_GPU=1 # a task that was given several GPUs starts a rank for each

# The launcher is the first of these Pythons that has multinode. The script's own Python need not have it.
command=$(command -v multinode) && beside=$(dirname "$(realpath "$command")")/python
for launcher in "$multinode_launcher" "$multinode_python" "$beside" "$here/.venv/bin/python" ""; do
    flags=-P
    [[ $PYTHONHOME && $launcher != "$multinode_python" ]] && flags=-EP # that variable is for the script's Python
    [[ $launcher ]] && "$launcher" "$flags" -c 'import multinode, psutil, tqdm' 2>/dev/null && break
done
if [[ -z $launcher && -z $MULTINODE_IMAGE ]]; then # an image may have it
    echo "multinode: no Python on $(hostname) has multinode. Activate one that has, and submit again." >&2
    exit 2
elif [[ -z $MULTINODE_IMAGE && $multinode_python ]]; then
    set -- --python="$multinode_python" "$@"
fi

# This is `srun multinode run ...`, run again inside the same allocation if a rank dies or hangs.
exec bash "$here/configs/restart.sh" ${launcher:+"--python=$launcher"} "$flags" -m multinode run "$@"
