"""--gpu: the memory of a GPU that a plan is made for."""

import re

from multinode.errors import InputError

# Sizes are in GB, with the A100 and H100 of the Snellius cluster. torch sees each MI250X die as a GPU.
MEMORY = {"T4": 16, "V100": 32, "A40": 48, "L40S": 48, "A100": 40, "H100": 94, "GH200": 96, "H200": 141}
MEMORY |= {"B200": 180, "MI210": 64, "MI250X": 64, "MI300X": 192}
WITHOUT_BF16 = ("T4", "V100")


def parse(text: str) -> tuple[float, bool]:
    """The GPU's memory in bytes, and whether it supports bf16."""
    words = re.split(r"[-_:, ]+", re.sub(r"(?<=\d) +(?=[GM]I?B)", "", text.upper().strip()))
    name = next((word for word in words if word in MEMORY), None)
    size = re.fullmatch(r"(\d+\.?\d*)(?:([GM])I?B?)?", words[-1])
    # Without a unit, the number may be the name of a model, as in RTX-4090.
    if size and float(size[1]) and (size[2] or ((name or len(words) == 1) and float(size[1]) < 1000)):
        return float(size[1]) * (1e6 if size[2] == "M" else 1e9), name not in WITHOUT_BF16
    if name and name == words[-1]:
        return MEMORY[name] * 1e9, name not in WITHOUT_BF16
    raise InputError(
        f"--gpu={text}: expected its memory, as in 80GB or A100-80GB, or one of {', '.join(MEMORY)}"
    )
