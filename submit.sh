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

script=$0
if [[ $0 == */slurm_script ]]; then # sbatch runs a copy of this file, so ask Slurm where the real one is
    script=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p' | sed -n 1p)
fi
here=$(dirname "${script%" $*"}")
source "$here/configs/site.sh" # modules, network settings and the virtual environment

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

# This is `srun multinode run ...`, run again inside the same allocation if a rank dies or hangs.
exec bash "$here/configs/restart.sh" -P -m multinode run "$@"
