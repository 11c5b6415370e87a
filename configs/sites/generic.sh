# shellcheck shell=bash
# What every cluster needs. site.sh sources this last.

# The job's Python goes in front of PATH, since a module that was loaded meanwhile may have taken that place.
multinode_bin=${multinode_python:+${multinode_python%/*}}
if [[ -x $multinode_bin/python && $(command -v python) != "$multinode_bin/python" ]]; then
    export PATH=$multinode_bin:$PATH
fi
if [[ $multinode_bin && -f ${multinode_bin%/*}/pyvenv.cfg ]]; then
    export VIRTUAL_ENV=${multinode_bin%/*}
fi

# srun does not inherit --cpus-per-task, and would give each rank one core.
if [[ ${SLURM_CPUS_PER_TASK:-} ]]; then
    export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
fi

# With --gres on the command line, the header's --gpus-per-node would make srun ask for more than the job has.
if [[ ${SLURM_GPUS_PER_NODE:-} =~ ^[0-9]+$ ]] && ((SLURM_GPUS_PER_NODE > ${SLURM_GPUS_ON_NODE:-SLURM_GPUS_PER_NODE})); then
    export SLURM_GPUS_PER_NODE=$SLURM_GPUS_ON_NODE
fi

export NCCL_DEBUG=${NCCL_DEBUG:-WARN} # without this, NCCL fails without saying why
export PYTHONUNBUFFERED=1             # without this, your own prints reach the log late, or never

# torchrun dies of USR1 unless it is told to pass it on, and then to give the ranks time to save.
export PET_SIGNALS_TO_HANDLE=${PET_SIGNALS_TO_HANDLE:-SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1}
export PET_SHUTDOWN_TIMEOUT=${PET_SHUTDOWN_TIMEOUT:-600}
