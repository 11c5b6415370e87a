"""The manual's recipe for node-local disks."""

import re
import shutil

import pictures
import pytest
from cluster import ONE_EACH
from harness import ROOT, column

from multinode.tools import pack


@pytest.mark.matrix
def test_a_run_resumes_from_a_copy_in_another_jobs_folder(cluster, run, tmp_path):
    shards = tmp_path / "imagenet"
    pack.main(pictures.write_folders(tmp_path / "pets"), shards, None, None, 1)
    lines = re.search(r"```bash\n(srun .*?)```", (ROOT / "docs/images.md").read_text(), re.DOTALL)[1]
    script = cluster.with_header("vanilla", "--nodes=2", *ONE_EACH.split())
    start = script.read_text().rpartition("exec bash")[0]
    script.write_text(start + lines.replace("/scratch-shared/$USER", str(tmp_path)))

    flags = {"task": "images", "width": 2, "max_steps": 2, "log_every": 1, "accelerator": "cpu"}
    for step in (1, 2):
        # The test nodes share one disk, so both copy onto empty files that are there already.
        local = shutil.copytree(shards, tmp_path / f"local_{step}/imagenet", copy_function=touch).parent
        more = {"run_name": "run", "resume": "auto", "stop_after": step}
        cluster.sbatch(script, "", flags | more, {"TMPDIR": local}).wait().ok()
        shutil.rmtree(local)
    assert len(column(run, "loss")) == 2


def touch(source, copy):
    open(copy, "w").close()
