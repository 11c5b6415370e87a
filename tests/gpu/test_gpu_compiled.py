"""--compile on real GPUs."""

import bare
import pytest
from harness import rows

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("built_in, strategy", [("gpt2", "ddp"), ("llama", "fsdp")], indirect=["built_in"])
def test_compiled(on_gpus, built_in, run, strategy, accelerator):
    on_gpus("vanilla", built_in, strategy=strategy, compile=True)
    bare.follows(run, built_in, loss=1e-2, norm=1e-1)
    if accelerator == "cuda":
        assert 0 < rows(run)[0]["peak_memory_mb"] < 1000
