"""The one check that a user's copy of our scripts still fits the installed package."""

from multinode.errors import InputError

# The last release that changed what vanilla.py, lightning_train.py or configs/restart.sh call in the package.
# Each of those files states this version, so change it there too.
SCRIPTS_VERSION = "0.4"


def refuse_other_version(file: str, version: str | None) -> None:
    if version != SCRIPTS_VERSION:
        raise InputError(
            f"your copy of {file} was written for multinode {version or 'before 0.4'}, and the installed "
            f"package needs that of {SCRIPTS_VERSION}. Move vanilla.py, lightning_train.py, "
            "configs/restart.sh and constraints.txt aside, run `multinode new .` in your project, and carry "
            "your edits over. Or install the version of multinode that constraints.txt names."
        )
