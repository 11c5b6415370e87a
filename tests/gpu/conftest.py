"""What the tests on the simulated GPU and on real ones train, and how the latter start a job."""

import json
import os
import shutil
import time

import pytest
import torch
from harness import Result, free_port, need_strategy

# `make gpu` sets these two. In a rehearsal, the tests that need a GPU run on the CPU.
REHEARSAL = bool(os.environ.get("GPU_REHEARSAL"))
DEADLINE = float(os.environ.get("GPU_DEADLINE", "inf"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not REHEARSAL and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if time.time() > DEADLINE:
        pytest.skip("this part's time is up")


@pytest.fixture
def accelerator():
    return "cpu" if REHEARSAL else "cuda"


@pytest.fixture
def on_gpus(python, accelerator):
    """Run a script to its end on two GPUs, or on the only one. A forked rank could not use CUDA."""

    def on_gpus(script, flags, env=None, **more):
        flags, devices = flags | more, 2 if torch.cuda.device_count() > 1 else 1
        need_strategy(flags.get("strategy", "auto"))
        flags |= {"accelerator": accelerator, "devices": devices, "batch_size": 6}
        if REHEARSAL:
            flags.setdefault("precision", "bf16")  # which is the default on a GPU
        # A job that hangs must leave pytest the time to print its log before `make gpu` ends the part.
        return python(script, flags, env=env).wait(min(600, DEADLINE + 90 - time.time())).ok()

    return on_gpus


@pytest.fixture
def nodes(shell):
    """Run a command as so many ranks, each under a hostname of its own. They all use the first GPU."""
    unshare = ["unshare", "--uts", *(["--map-root-user"] if os.geteuid() else [])]
    name_the_host = 'hostname "$NCCL_HOSTID" && exec "$@"'

    def nodes(ranks, *command, env=None, seconds=150):
        shared = {"WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        shared |= {"CUDA_VISIBLE_DEVICES": "" if REHEARSAL else 0, "NVIDIA_TF32_OVERRIDE": 0} | (env or {})
        each = [
            shared | {"RANK": rank, "LOCAL_RANK": 0, "NCCL_HOSTID": f"node{rank}"} for rank in range(ranks)
        ]
        jobs = [shell(*unshare, "sh", "-c", name_the_host, "sh", *command, env=own) for own in each]
        results = [job.wait(seconds) for job in jobs]
        status = next((result.status for result in results if result.status), 0)
        return Result(status, "".join(result.log for result in reversed(results)))

    return nodes


@pytest.fixture(scope="session")
def wide_model(tiny_model, tmp_path_factory):
    """tiny_model, with a vocabulary from which on the loss is computed in chunks."""
    import transformers

    folder = tmp_path_factory.mktemp("wide_model")
    shutil.copytree(tiny_model, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model*"))
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(tiny_model, vocab_size=4096)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def chats_to_pack(tmp_path_factory):
    path = tmp_path_factory.mktemp("chats") / "chats.jsonl"
    with path.open("w") as file:
        for n in range(60):
            question = {"role": "user", "content": f"Add {n} and 2." + " Please." * (n % 3)}
            answer = {"role": "assistant", "content": f"That is {n + 2}." + " Yes." * (n % 4)}
            print(json.dumps({"messages": [question, answer]}), file=file)
    return path


@pytest.fixture
def built_in(request, corpus):
    """The flags of the task that a test's parameter names, in a shape that takes a real model's paths."""
    flags = {"global_batch_size": 12, "max_steps": 4, "warmup_steps": 2, "lr": 3e-3, "grad_clip": 0.05}
    flags |= {"log_every": 1, "accelerator": "cpu"}
    name, _, data = request.param.partition("_")
    if name == "images":
        return flags | {"task": "images", "width": 4, "lr": 3e-4}
    if name in ("gpt2", "llama"):
        flags |= {"data": corpus, "layers": 2, "heads": 4, "width": 32, "seq_len": 16, "vocab_size": 4096}
        return flags | {"architecture": name} | ({"kv_heads": 2} if name == "llama" else {})
    flags |= {"task": "hf", "model": request.getfixturevalue("wide_model"), "seq_len": 128}
    flags |= {"data": request.getfixturevalue("chats_to_pack") if data == "chats" else corpus}
    return flags | ({"lora_rank": 2} if name == "lora" else {})
