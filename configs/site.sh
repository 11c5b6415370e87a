# shellcheck shell=bash
# Source this cluster's file from sites/, and then generic.sh, which every cluster needs. MULTINODE_SITE names
# that file, or else Slurm's name for the cluster does. A project's own file is taken before ours.

multinode_configs=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# submit.sh sets multinode_project, and multinode_launcher if it knows which Python has the package.
multinode_root=${multinode_project:-${multinode_configs%/*}}
source "$multinode_configs/python.sh"
multinode_found=$(multinode_find_python "$multinode_root" "${multinode_project:-}")
multinode_python=${multinode_found:-${multinode_launcher:-}}

multinode_site=${MULTINODE_SITE:-${SLURM_CLUSTER_NAME:-}}
# Outside a job, ask Slurm. Where it has no configuration, scontrol would search DNS for one.
if [[ -z $multinode_site ]] &&
    [[ -f ${SLURM_CONF:-/etc/slurm/slurm.conf} || -f /run/slurm/conf/slurm.conf ]]; then
    multinode_site=$(timeout 10 scontrol show config | sed -n 's/^ClusterName *= *//p') || true
fi

multinode_files=({"$multinode_root/configs","$multinode_configs"}/sites/"$multinode_site.sh")
[[ $multinode_site == */* ]] && multinode_files=("$multinode_site")
[[ ${MULTINODE_SITE:-} ]] || multinode_files+=("$multinode_root/configs/sites/generic.sh")
for multinode_file in "${multinode_files[@]}" ""; do
    [[ -f $multinode_file ]] && break
done

if [[ $multinode_file ]]; then
    # After sbatch --export=NONE, the job may lack the `module` command of a login shell.
    if [[ ${SLURM_EXPORT_ENV:-ALL} != ALL* && -z $(type -t module) && $multinode_file != */generic.sh ]]; then
        # shellcheck source=/dev/null
        source /etc/profile || true
    fi
    multinode_before=${VIRTUAL_ENV:-}:${CONDA_PREFIX:-}
    # shellcheck source=/dev/null
    if [[ ! -f ${multinode_file%/*}/generic.sh ]] && grep -q '^source .*/generic\.sh' "$multinode_file"; then
        source <(sed '/^source .*\/generic\.sh/d' "$multinode_file") # that file is the package's, and comes below
    else
        source "$multinode_file"
    fi
    # The file may have activated an environment, or have loaded the only Python that has torch.
    if [[ $multinode_before != "${VIRTUAL_ENV:-}:${CONDA_PREFIX:-}" || -z $multinode_found ]]; then
        multinode_found=$(multinode_find_python "$multinode_root" "${multinode_project:-}")
        multinode_python=${multinode_found:-$multinode_python}
    fi
elif [[ ${MULTINODE_SITE:-} ]]; then
    echo "MULTINODE_SITE=$MULTINODE_SITE, but there is no ${multinode_files[0]}" >&2
    return 2
fi
source "$multinode_configs/sites/generic.sh"
