"""Python imports this file as it starts, because the monitor has put this folder on PYTHONPATH.

It starts the probe, and leaves the paths as they would be without us. Python then runs the script as usual.
"""

import importlib.util
import os
import sys
from typing import Any

HERE = os.path.dirname(__file__)

# Load the probe by its path, since this Python may not have our package, and the script's own name may be
# multinode.py.
spec: Any = importlib.util.spec_from_file_location("multinode_probe", os.path.join(HERE, "../probe.py"))
module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
vars(module)["probe"] = module.Probe(*map(int, os.environ.pop("MULTINODE_PROBE").split()))
module.probe.watch_unchanged_script()

sys.path.remove(HERE)
if others := os.environ.pop("PYTHONPATH").partition(os.pathsep)[2]:
    os.environ["PYTHONPATH"] = others
ours = sys.modules.pop("sitecustomize")
if importlib.util.find_spec("sitecustomize"):  # run any sitecustomize that this file has shadowed
    importlib.import_module("sitecustomize")
else:
    sys.modules["sitecustomize"] = ours
