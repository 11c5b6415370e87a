"""Print the variables that `accelerate launch` would give a script for a configuration file.

The script's own Python runs this text, so it may use only accelerate and the standard library of Python 3.9.
"""

import json
import os
import sys

OURS = ("MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS")  # multinode sets these from the job's layout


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
