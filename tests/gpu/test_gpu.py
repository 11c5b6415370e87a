"""The CUDA path. These start real commands, on every GPU of the machine."""

import bare
import pytest
import torch
from harness import PAIRS, SCRIPTS, TASKS, need_strategy, rows

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
STAGES = [
    (script, f"deepspeed_stage_{stage}") for script in SCRIPTS for stage in ("3", "2_offload", "3_offload")
]


@pytest.fixture
def on_gpus(python, tiny):
    def on_gpus(script, strategy, *more):
        need_strategy(strategy)
        flags = {"accelerator": "cuda", "devices": min(2, torch.cuda.device_count()), "batch_size": 6}
        return python(script, tiny | flags | {"strategy": strategy}, *more).wait(600).ok()

    return on_gpus


@pytest.mark.parametrize("script, strategy", PAIRS + STAGES)
def test_fp32_stops_and_resumes_on_the_curve(on_gpus, tiny, run, script, strategy):
    on_gpus(script, strategy, "--precision=fp32", "--stop_after=7")
    on_gpus(script, strategy, "--resume")
    bare.follows(run, tiny)


@pytest.mark.parametrize("script, strategy", PAIRS + STAGES[:1])
def test_bf16_is_the_default(on_gpus, tiny, run, tmp_path, script, strategy):
    on_gpus(script, strategy, f"--task={TASKS / 'observed.py'}")
    assert '["torch.bfloat16"]' in (tmp_path / "seen_0.json").read_text()
    bare.follows(run, tiny, loss=1e-2, norm=1e-1)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_compiled(on_gpus, tiny, run, strategy):
    on_gpus("vanilla", strategy, "--compile")
    bare.follows(run, tiny, loss=1e-2, norm=1e-1)
    assert 0 < rows(run)[0]["peak_memory_mb"] < 1000


def test_two_ranks_on_one_gpu_are_refused(python, tiny):
    flags = tiny | {"accelerator": "cuda", "devices": 2, "batch_size": 6}
    python("vanilla", flags, env={"CUDA_VISIBLE_DEVICES": 0}).wait().refused("would share one GPU")


def test_the_doctor_reads_the_transport(shell):
    log = shell("torchrun", "--standalone", "--nproc-per-node=gpu", "-m", "multinode", "doctor").wait().log
    assert "NCCL over " in log
