#!/bin/bash
#SBATCH --time=01:00:00
#SBATCH --partition=gpu_a100
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-gpu=16    # Slurm refuses --cpus-per-task beside this
#SBATCH --signal=USR1@180    # three minutes before the limit: requeue a script that can resume
#SBATCH --requeue
#SBATCH --open-mode=append   # without this, a requeue wipes the log

# For any script that works under torchrun: sbatch [Slurm's options] submit.sh train.py [its arguments]
# Inside salloc: bash submit.sh train.py [its arguments]
set -eo pipefail

# The job runs the Python that is active when you submit it. Put any `module load` or `export` lines here.

# The package does the rest. If its command is not on PATH, take the Python that has written this file.
command -v multinode >/dev/null && exec multinode job "$0" "$@"
exec PYTHON ${PYTHONHOME:+-E} -P -m multinode job "$0" "$@"
