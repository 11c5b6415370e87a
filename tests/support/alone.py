"""Run vanilla.py in a forked process as plain python would, with no launcher's variables."""

import os
import runpy
from pathlib import Path

for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
    del os.environ[name]
runpy.run_path(str(Path(__file__).parents[2] / "vanilla.py"), run_name="__main__")
