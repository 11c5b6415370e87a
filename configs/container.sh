#!/bin/bash
# Run a command in the Apptainer or Singularity image $MULTINODE_IMAGE: bash container.sh python ...
# Words such as --bind=FOLDER before the command make more folders visible.
set -eo pipefail

if ! runtime=$(command -v apptainer || command -v singularity); then
    echo "multinode: MULTINODE_IMAGE is set, but $(hostname) has neither apptainer nor singularity." >&2
    exit 2
elif [[ ! -e $MULTINODE_IMAGE ]]; then
    echo "multinode: MULTINODE_IMAGE=$MULTINODE_IMAGE does not exist on $(hostname)." >&2
    exit 2
fi

# An image has no Slurm, yet a rank must be able to requeue its job or to end a frozen step. This loop runs
# such commands on the host, for as long as the container lives. multinode/cluster/slurm.py sends them.
MULTINODE_RELAY=$(mktemp -d /tmp/multinode.XXXXXX)
export MULTINODE_RELAY
cd "$MULTINODE_RELAY" && mkfifo requests && exec {requests}<>requests # a fixed number could be that of the script's probe
(
    set +e
    trap '' INT TERM USR1 # Slurm signals every process, and the requeue comes after that
    exec {pause}<> <(:)   # reading this is a sleep that starts no process
    while kill -0 $$; do
        # `-t 0` only looks for a request. A read with a timeout could end in mid-line, and lose it.
        read -r -t 0 -u "$requests" || { read -r -t 0.05 -u "$pause"; continue; }
        read -r -u "$requests" -a words && [[ ${words[1]} =~ ^(scontrol|scancel)$ ]] || continue
        "${words[@]:1}" >"${words[0]}.out" 2>"${words[0]}.err"
        echo $? >"${words[0]}.status"
    done
    rm -r "$MULTINODE_RELAY"
) </dev/null &>/dev/null &
cd "$OLDPWD"

project=$(cd "$(dirname "$0")/.." && pwd)
options=(--bind "$project" --bind "$PWD" --bind "$MULTINODE_RELAY")
options+=(${MULTINODE_RESTART_FOLDER:+--bind "${MULTINODE_RESTART_FOLDER%/*}"}) # the cache, which holds it
while [[ $1 == --bind=* ]]; do options+=("$1") && shift; done
[[ -e /dev/nvidiactl ]] && options+=(--nv) # the host's driver; a ROCm image needs only /dev, which it has
((EUID)) || options+=(--userns)            # root may lack a capability that it would ask for
export PYTHONNOUSERSITE=1                  # packages in ~/.local would hide the image's own
# --silent leaves only errors: every task would warn of a folder that the site binds already.
exec "$runtime" --silent exec "${options[@]}" "$MULTINODE_IMAGE" "$@" {requests}>&-
