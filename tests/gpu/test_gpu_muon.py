"""--optimizer=muon on real GPUs."""

import bare
import pytest

pytestmark = pytest.mark.gpu


def test_fp32_resumes_on_the_curve(on_gpus, short, run):
    flags = short | {"optimizer": "muon"}
    on_gpus("vanilla", flags, strategy="fsdp", precision="fp32", stop_after=3)
    on_gpus("lightning", flags, strategy="ddp", precision="fp32", resume=True)
    bare.follows(run, flags)


def test_bf16_stays_near_the_curve(on_gpus, short, run):
    flags = short | {"optimizer": "muon"}
    on_gpus("vanilla", flags, strategy="fsdp")
    bare.follows(run, flags, loss=1e-2, norm=1e-1)
