"""An unchanged script on NCCL: the probe sees a collective that is under way, and disturbs no CUDA graph."""

import sys

import pytest
import torch

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs NCCL")]

SCRIPT = """
import os, sys, time
probe = sys.modules["multinode_probe"]
import torch, torch.distributed as dist
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
x = torch.ones(4, device="cuda")
dist.all_reduce(x)
torch.cuda.synchronize()
with torch.cuda.graph(torch.cuda.CUDAGraph()):
    y = x * 2
    time.sleep(2.5)
weight = torch.nn.Parameter(x.clone())
weight.grad = x
torch.compile(torch.optim.SGD([weight]).step, backend="eager")()
torch.cuda._sleep(5 * 10**9)
dist.all_reduce(x)
collectives = lambda: probe.collectives(probe.flight_records(with_entries=True))
print("during", collectives())
torch.cuda.synchronize()
time.sleep(1)
print("after", collectives())
dist.destroy_process_group()
"""


def test_the_probe_reads_nccls_collectives(shell, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    log = shell(sys.executable, "-m", "multinode", "run", "train.py").wait().ok().log
    members = list(range(torch.cuda.device_count()))
    assert f"'pending': [['nccl 0', 2, 'all_reduce', [[4]], {members}]]" in log, log
    assert "after {'entered': {'nccl 0': 2}, 'pending': []," in log, log
