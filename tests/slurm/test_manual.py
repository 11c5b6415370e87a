"""The commands of the tutorial and the recipes run on the test cluster, and every link leads somewhere."""

import json
import re
import shutil

import pytest
from harness import ROOT, beyond

# Each command runs as it is written, with a small job's options added after its own.
PREAMBLE = """
source configs/site.sh
python() { command python "$@" --accelerator=cpu $SMALL; }
salloc() { command salloc "$@" --accelerator=cpu $SMALL; }
sbatch() {
    command sbatch --gpus-per-node=1 --ntasks-per-node=1 "$@" --accelerator=cpu $SMALL $SHORT
    while [[ $(squeue --noheader) ]]; do sleep 0.5; done
}
"""
LLAMA = "--layers=1 --width=32 --heads=4 --kv_heads=2 --mlp_width=32 --seq_len=16 --global_batch_size=16"
SMALL = {"tutorial": "--layers=1 --width=32 --seq_len=16 --max_steps=4 --eval_samples=8"}
SMALL |= {
    "Pretrain": f"{LLAMA} --compile=false --eval_samples=8",
    "Fine-tune": "--seq_len=64",
    "Sweep": "--max_steps=4",
}


def blocks(text):
    return "".join(re.findall(r"(?<!-->\n)```bash\n(.*?)```", text, re.DOTALL))


RECIPES = {
    part.partition("\n")[0]: blocks(part)
    for part in (ROOT / "docs/recipes.md").read_text().split("\n## ")[1:]
}
COMMANDS = {"tutorial": blocks((ROOT / "docs/tutorial.md").read_text())} | RECIPES
COMMANDS["README"] = "\n".join(re.findall(r"^sbatch .*", (ROOT / "README.md").read_text(), re.MULTILINE))


@pytest.mark.parametrize("name", [name if name == "tutorial" else beyond(name) for name in COMMANDS])
def test_the_commands_run(cluster, tmp_path, corpus, tiny_model, name):
    for path in [*ROOT.glob("*.py"), *ROOT.glob("*.sh"), ROOT / "configs", ROOT / "examples"]:
        (shutil.copytree if path.is_dir() else shutil.copy)(path, tmp_path / path.name)
    (tmp_path / "corpus").mkdir()
    shutil.copy(corpus, tmp_path / "corpus")
    chats = [{"prompt": f"What is {number}?", "completion": f"It is {number}."} for number in range(40)]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    # The nodes have no internet.
    lines = re.sub(r"(--model=|--tokenizer=)\S+", rf"\g<1>{tiny_model}", COMMANDS[name])
    lines = lines.replace("--run_name=base", "--run_name=base --max_steps=4").replace("=28000", "=6")

    env = {"SMALL": SMALL.get(name, ""), "SHORT": "--max_steps=4" * (name == "README")}
    cluster.start("bash", "-ec", PREAMBLE + lines, env=env).wait(300).ok()
    states = re.findall(r"JobState=(\w+)", (cluster.home / "jobcomp.log").read_text())
    assert len(states) >= lines.count("sbatch") and set(states) == {"COMPLETED"}, cluster.drain()


@pytest.mark.quick
def test_every_link_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], (
                f"{page.name}: {name}#{anchor}"
            )
