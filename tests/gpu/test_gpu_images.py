"""timm's models on real GPUs: bytes from the workers, channels-last, bf16 and sharded blocks."""

import pictures
import pytest
from harness import column

pytestmark = [pytest.mark.gpu, pytest.mark.vision]


@pytest.mark.parametrize("script, strategy", [("vanilla", "fsdp"), ("lightning", "ddp")])
def test_the_recipe_follows_the_cpus_curve_in_bf16(on_gpus, python, run, tmp_path, script, strategy):
    pytest.importorskip("timm")
    flags = {"task": "images", "data": pictures.write_folders(tmp_path / "pets"), "image_size": 32}
    flags |= {"model": "test_convnext", "augment": "randaugment", "mixup": 0.4, "cutmix": 1, "workers": 2}
    flags |= {"global_batch_size": 12, "max_steps": 4, "log_every": 1}
    on_cpu = python("vanilla", flags | {"accelerator": "cpu", "batch_size": 12, "run_name": "cpu"})
    on_gpus(script, flags, strategy=strategy, activation_checkpointing=True)
    on_cpu.wait().ok()
    for name in ("loss", "val_loss"):
        assert column(run, name) == pytest.approx(column(run.with_name("cpu"), name), abs=1e-2)
