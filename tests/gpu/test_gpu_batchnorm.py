"""The CUDA kernels of the synchronized BatchNorm, and predictions on a GPU."""

import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
from harness import SUPPORT, TASKS

pytestmark = pytest.mark.gpu


def test_a_layer_computes_what_torchs_does_on_the_whole_batch(shell, accelerator):
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    shell(sys.executable, *torchrun, SUPPORT / "batchnorm_ranks.py", env={"DEVICE": accelerator}).wait().ok()


def test_a_gpu_predicts_what_a_cpu_does(on_gpus, shell, run, tmp_path, accelerator):
    on_gpus("vanilla", {"task": TASKS / "predicting.py", "max_steps": 2})
    outputs = []
    for name, device in (("first", accelerator), ("second", "cpu")):
        flags = f"--output={name}", f"--accelerator={device}"
        shell(sys.executable, "-m", "multinode", "predict", run, *flags).wait().ok()
        outputs.append(np.array(pq.read_table(tmp_path / name)["output"].to_pylist()))
    assert outputs[0] == pytest.approx(outputs[1], abs=3e-2)
