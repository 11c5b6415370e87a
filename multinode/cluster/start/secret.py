"""A secret that the ranks of a job share. Without it, any user of the cluster could pose as a rank."""

import os
import secrets
import tempfile

from multinode.cluster import slurm
from multinode.cluster.start.launcher import Place
from multinode.files import cache_folder

VARIABLE = "MULTINODE_SECRET"  # our sbatch scripts and --devices make a new one for each job


def find(place: Place) -> bytes:
    """The secret from the variable, or else from a file in the cache if all ranks should see that file."""
    if VARIABLE in os.environ:
        return os.fsencode(os.environ[VARIABLE])
    if not slurm.job_id() and place.masters not in (["127.0.0.1"], ["localhost"]):
        return b""  # machines that are started by hand may have no folder in common
    path = cache_folder() / "secret"
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:  # only we can read it
                draft.write(secrets.token_bytes(32))
                os.link(draft.name, path)  # unlike a rename, this fails if another rank was quicker
        return path.read_bytes()
    except FileExistsError:
        return path.read_bytes()
    except OSError:  # a cache that cannot be written must not keep a job from starting
        return b""
