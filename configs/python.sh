# shellcheck shell=bash
# Which Python a job should run. site.sh asks before a site's modules can hide it. docs/sites.md has the rules.

# Print the path of the Python $1, if it has all the packages that follow.
multinode_python_with() {
    "$1" -c 'import importlib.util, sys
sys.path = list(filter(None, sys.path))
all(map(importlib.util.find_spec, sys.argv[1:])) and print(sys.executable)' "${@:2}" 2>/dev/null
}

# Print the Python for the project in the folder $1, or nothing. $2 is set for a script that is not ours.
multinode_find_python() {
    local conda=${CONDA_PREFIX:-} needs=(torch) active="" own="" first folder
    for folder in "$1/venv" "$1/.venv"; do
        [[ -x $folder/bin/python ]] && own=$folder/bin/python
    done
    # conda's base is active in every shell, whether it is meant or not. And `make` takes only a venv.
    [[ -d $conda/condabin || ${multinode_make:-} ]] && conda=""
    if [[ $own && -z ${2:-} ]]; then # that one was made for our scripts, so another must have the package too
        needs+=(multinode)
        [[ $conda && -z $(multinode_python_with "$conda/bin/python" "${needs[@]}") ]] && conda=""
    fi
    for folder in "$conda" "${VIRTUAL_ENV:-}"; do
        [[ $folder && -x $folder/bin/python ]] && active=$folder/bin/python
    done

    # The Python on PATH wins if somebody has put it there on purpose, and not as the base of the environment.
    first=$(multinode_python_with "$(command -v python || echo python3)" "${needs[@]}")
    [[ -z $first || -x $first ]] || first=$(command -v python) # a wrapper, whose own Python is in a container
    if [[ ${multinode_make:-} ]]; then
        first=""
    elif [[ $active$own ]]; then
        [[ $first == /usr/bin/* || -d ${first%/*}/../condabin || $first -ef ${active:-$own} ]] && first=""
        [[ $active || ${LOADEDMODULES:-} ]] || first=""
    fi
    echo "${first:-${active:-$own}}"
}
