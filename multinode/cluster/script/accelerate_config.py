"""Turn a configuration file of `accelerate launch` into the variables that it would give a script.

accelerate does the conversion in a separate process, so that no monitor has to import torch.
"""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

from multinode.errors import InputError

OURS = ("MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS")  # multinode sets these from the job's layout


def find(given: str | None) -> Path | None:
    """The given file, or else the one that `accelerate config` has written."""
    if given:
        return None if given == "none" else Path(given)
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    default = Path(home, "accelerate/default_config.yaml").expanduser()
    return default if os.path.isfile(default) and importlib.util.find_spec("accelerate") else None


def variables(file: Path) -> dict[str, str]:
    command = [sys.executable, "-P", "-m", __name__, str(file)]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        problem = done.stderr.strip().rpartition("\n")[2].rstrip(".")
        raise InputError(
            f"cannot follow accelerate's configuration {file}: {problem}. To run without it, put "
            "--accelerate_config=none before the script's name."
        )
    return dict(json.loads(done.stdout.splitlines()[-1]))


def translate(file: str) -> dict[str, str]:
    """The steps of accelerate's launch_command(), without the launch itself."""
    from accelerate.commands import launch

    # These numbers only pass accelerate's checks. A script takes the real ones from torchrun's variables.
    layout = ["--num_machines=1", "--num_processes=2", "--main_process_port=0"]
    arguments = launch.launch_command_parser().parse_args([f"--config_file={file}", *layout, "script.py"])
    # No public call merges the file into the arguments. test_run.py fails if this name changes.
    arguments, config, has_precision = launch._validate_launch_command(arguments)
    if arguments.tpu or config.compute_environment != "LOCAL_MACHINE":
        sys.exit("it is for TPUs or SageMaker")
    if arguments.gpu_ids != "all":
        sys.exit("gpu_ids must be all, since the job decides on the GPUs")
    before = dict(os.environ)
    if arguments.use_deepspeed:
        fields = [*config.deepspeed_config, *["mixed_precision"] * has_precision]
        arguments.deepspeed_fields_from_accelerate_config = ",".join(fields)
        _, env = launch.prepare_deepspeed_cmd_env(arguments)
    elif arguments.use_fsdp or arguments.use_megatron_lm or arguments.multi_gpu:
        env = launch.prepare_multi_gpu_env(arguments)
    else:
        arguments.mpirun_hostfile = None
        _, env = launch.prepare_simple_launcher_cmd_env(arguments)
    return {name: value for name, value in env.items() if before.get(name) != value and name not in OURS}


if __name__ == "__main__":
    print(json.dumps(translate(sys.argv[1])))
