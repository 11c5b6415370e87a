# shellcheck shell=bash
# For the files in sites/, this sets multinode_venv: to the active virtual environment, else to .venv or venv
# beside the scripts, else to nothing.

multinode_root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
for multinode_venv in "${VIRTUAL_ENV:-}" "$multinode_root/.venv" "$multinode_root/venv" ""; do
    if [[ $multinode_venv && -x $multinode_venv/bin/python ]]; then
        break
    fi
done
