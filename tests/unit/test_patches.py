"""Each of torch's private names that cluster/patches.py uses is still needed, and still works."""

import sys

import pytest

pytestmark = pytest.mark.quick


@pytest.mark.newest
def test_loader_workers_survive_term_only_with_the_patch(shell):
    code = """if True:
        import os, signal, time, torch
        from multinode.cluster import patches
        class Struck:
            def __len__(self):
                return 1
            def __getitem__(self, index):
                os.system(f"kill {os.getpid()}")
                time.sleep(0.2)
                return 7
        def read():
            return list(torch.utils.data.DataLoader(Struck(), None, num_workers=1))
        try:
            read()
            raise SystemExit("torch's workers now survive TERM by themselves")
        except RuntimeError:
            patches.let_loader_workers_ignore_signals()
        assert read() == [7]
    """
    shell(sys.executable, "-c", code).wait().ok()


def test_new_groups_take_the_timeout_only_with_the_patch(shell):
    code = """if True:
        import datetime, torch, torch.distributed as dist
        from multinode.cluster import patches
        week = datetime.timedelta(days=7)
        def timeout():
            return dist.new_group()._get_backend(torch.device("cpu")).options._timeout
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=week)
        assert timeout() < week, "groups now take the timeout of the first by themselves"
        patches.set_default_timeout(week)
        assert timeout() == week
    """
    shell(sys.executable, "-c", code).wait().ok()
