"""DDP and FSDP on real GPUs. `make gpu` runs these first."""

import sys

import bare
import pytest
import torch
from harness import BUILT_IN, SCRIPTS, TASKS
from torch.nn.attention import SDPBackend, sdpa_kernel

from multinode.tasks.gpt import GPTTask

pytestmark = pytest.mark.gpu
EXACT = {"NVIDIA_TF32_OVERRIDE": 0}  # or cuDNN's convolutions would round more than the CPU's


@pytest.mark.parametrize("strategy", ["fsdp", "ddp"])
@pytest.mark.parametrize("script", SCRIPTS)
def test_fp32_stops_and_resumes_on_the_curve(on_gpus, tiny, run, script, strategy):
    on_gpus(script, tiny, strategy=strategy, precision="fp32", stop_after=7)
    on_gpus(script, tiny, strategy=strategy, precision="fp32", resume=True)
    bare.follows(run, tiny)


@pytest.mark.parametrize("strategy", ["fsdp", "ddp"])
@pytest.mark.parametrize("script", SCRIPTS)
def test_bf16_is_the_default(on_gpus, tiny, run, tmp_path, script, strategy):
    on_gpus(script, tiny, strategy=strategy, task=TASKS / "observed.py")
    assert '["torch.bfloat16"]' in (tmp_path / "seen_0.json").read_text()
    bare.follows(run, tiny, loss=1e-2, norm=1e-1)


@pytest.mark.parametrize("script, strategy", [("vanilla", "fsdp"), ("lightning", "ddp")])
@pytest.mark.parametrize("built_in", BUILT_IN, indirect=True)
def test_a_built_in_task_follows_the_curve_in_fp32(on_gpus, built_in, run, script, strategy):
    on_gpus(script, built_in, EXACT, strategy=strategy, precision="fp32")
    bare.follows(run, built_in)


@pytest.mark.parametrize("script, strategy", [("lightning", "fsdp"), ("vanilla", "ddp")])
@pytest.mark.parametrize("built_in", BUILT_IN, indirect=True)
def test_a_built_in_task_follows_the_curve_in_bf16(on_gpus, built_in, run, script, strategy):
    on_gpus(script, built_in, strategy=strategy)
    bare.follows(run, built_in, loss=1e-2, norm=1e-1)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_batch_of_a_users_class_reaches_the_loss_intact(on_gpus, tiny, run, script):
    on_gpus(script, tiny, strategy="fsdp", task=TASKS / "own_batch.py", precision="fp32")
    bare.follows(run, tiny)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_grouped_query_attention_has_a_fused_kernel(accelerator, dtype):
    if accelerator == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a GPU with bf16")
    task = GPTTask(architecture="llama", layers=1, heads=4, kv_heads=2, width=256, vocab_size=256)
    model, ids = task.build_model().to(accelerator, dtype), torch.arange(64, device=accelerator)[None]
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):  # raises if neither fits
        model(ids).float().mean().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_two_ranks_on_one_gpu_are_refused(python, tiny, accelerator):
    flags = tiny | {"accelerator": "cuda", "devices": 2, "batch_size": 6}
    result = python("vanilla", flags, env={"CUDA_VISIBLE_DEVICES": 0}).wait()
    result.refused("would share one GPU" if accelerator == "cuda" else "GPUs were asked for")


def test_the_doctor_reads_the_transport(shell, accelerator):
    ranks = f"--nproc-per-node={max(1, torch.cuda.device_count())}"
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", ranks
    log = shell(*torchrun, "-m", "multinode", "doctor").wait().log
    assert ("NCCL over " if accelerator == "cuda" else "gloo (TCP)") in log, log
