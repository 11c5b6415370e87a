"""DeepSpeed, FairScale and Horovod on real GPUs."""

import bare
import pytest
from harness import SCRIPTS, TASKS

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("script", SCRIPTS)]
LIBRARIES = ["deepspeed", "deepspeed_stage_3", "fairscale", "horovod"]


@pytest.mark.parametrize("strategy", [*LIBRARIES, "deepspeed_stage_2_offload", "deepspeed_stage_3_offload"])
def test_fp32_stops_and_resumes_on_the_curve(on_gpus, tiny, run, script, strategy):
    on_gpus(script, tiny, strategy=strategy, precision="fp32", stop_after=7)
    on_gpus(script, tiny, strategy=strategy, precision="fp32", resume=True)
    bare.follows(run, tiny)


@pytest.mark.parametrize("strategy", LIBRARIES)
def test_bf16_is_the_default(on_gpus, tiny, run, tmp_path, script, strategy):
    on_gpus(script, tiny, strategy=strategy, task=TASKS / "observed.py")
    assert '["torch.bfloat16"]' in (tmp_path / "seen_0.json").read_text()
    bare.follows(run, tiny, loss=1e-2, norm=1e-1)


@pytest.mark.parametrize("built_in", ["llama", "lora_chats"], indirect=True)
def test_a_built_in_task_follows_the_curve_under_zero_3(on_gpus, built_in, run, script):
    on_gpus(script, built_in, strategy="deepspeed_stage_3")
    bare.follows(run, built_in, loss=1e-2, norm=1e-1)
