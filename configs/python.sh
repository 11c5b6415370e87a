# shellcheck shell=bash
# Print the Python that a job should run, or nothing if no environment is active, the project in the folder $1
# has none, and the Python on PATH has no torch. site.sh asks before a site's modules can hide it.

multinode_find_python() {
    local conda=${CONDA_PREFIX:-} folder environment="" first
    # The first Python on PATH, if it has torch.
    first=$("$(command -v python || echo python3)" -c \
        'import importlib.util, sys; importlib.util.find_spec("torch") and print(sys.executable)' 2>/dev/null)

    # conda's base is active in every shell, whether it is meant or not.
    [[ -d $conda/condabin || ${multinode_make:-} ]] && conda=""
    for folder in "${VIRTUAL_ENV:-}" "$conda" "$1/.venv" "$1/venv"; do
        if [[ $folder && -x $folder/bin/python ]]; then
            environment=$folder/bin/python
            break
        fi
    done

    if [[ ${multinode_make:-} ]]; then # `make` takes a venv, or makes one from the site's own Python
        echo "$environment"
    elif [[ -z $environment ]]; then
        echo "$first"
    elif [[ $conda && $first == "$conda"/bin/* ]]; then # conda was activated after a venv
        echo "$first"
    elif [[ ${LOADEDMODULES:-} && $first && $first != /usr/bin/* && ! -d ${first%/*}/../condabin ]] &&
        ! [[ $first -ef $environment ]]; then # a module's Python, from which the environment was not made
        echo "$first"
    else
        echo "$environment"
    fi
}
