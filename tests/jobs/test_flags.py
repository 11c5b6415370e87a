"""Flags arrive as typed, and a bad one is refused before any work."""

import json
import re
import subprocess
import sys

import pytest
from harness import ROOT, SCRIPTS, beyond, need_strategy, rows, words
from hypothesis import given
from hypothesis import strategies as st

from multinode import InputError
from multinode.recipe.flags import COMMON, checks, parsing, precedence

pytestmark = pytest.mark.quick


def read(*argv):
    return precedence.read(list(argv)).flags


@pytest.mark.parametrize(
    "name", ["1e3", "2026_12_25", "a,b", "exp#3", "None", "True", "[x]", "007", "a b", "$(id)"]
)
def test_text_stays_as_typed(name):
    assert read(f"--run_name={name}").run_name == read("--run_name", name).run_name == name


@given(st.text(min_size=1))
def test_any_text_passes_through_fire(text):
    assert parsing.read_command_line([f"--entity={text}"])["entity"].text == text


@pytest.mark.parametrize(
    "argv, value",
    [("--compile", True), ("--compile=false", False), ("--compile=True", True), ("--nocompile", False)],
)
def test_booleans(argv, value):
    assert read(argv).compile is value


@pytest.mark.parametrize(
    "argv, message",
    [
        ("--compile=maybe", "true or false"),
        ("--batch_size=2.5", "a whole number"),
        ("--max_steps=1.000", "a whole number"),
        ("--max_steps=1e-1", "a whole number"),
        ("--batch_size=0", "1 or more"),
        ("--lr=nan", "a finite number"),
        ("--lr", "needs a value"),
        ("--nodes", "needs a value"),
        ("--bach_size=3", "Did you mean --batch_size"),
        ("--strategy=zero", "one of auto"),
        ("train", "not a flag"),
        ("--run_name=../x", "one folder"),
        ("--run_name=..", "one folder"),
        ("--resume", "needs the --run_name"),
        ("--max_steps=3 --epochs=1", "give one"),
        ("--width=30 --heads=4", "not a multiple"),
        ("--data=nowhere", "does not exist"),
        ("--config=nowhere.yaml", "cannot read"),
        ("--task=nothing", "neither a Python file"),
    ],
)
def test_a_bad_flag_is_named(argv, message):
    with pytest.raises(InputError, match=message):
        read(*argv.split())


@pytest.mark.parametrize(
    "flags, message",
    [
        ({"bach_size": 3}, "--batch_size"),
        ({"global_batch_size": 10, "batch_size": 2, "devices": 2}, "not a multiple"),
        ({"nodes": 2}, "--nodes=2"),
        ({"strategy": "ddp", "hybrid_shard": True}, "applies to fsdp"),
    ],
)
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_refusal_writes_nothing_and_never_imports_torch(python, tmp_path, script, flags, message):
    result = python(script, flags | {"accelerator": "cpu"}, env={"PYTHONPROFILEIMPORTTIME": 1}).wait()
    assert result.status == 2 and message in result.log
    assert " torch\n" not in result.log and " fire\n" in result.log
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_after_other_flags_trains_nothing(python, tmp_path, script):
    result = python(script, {"lr": 1}, "--help").wait().ok()
    assert "--global_batch_size" in result.log and "--seq_len=128" in result.log
    assert not (tmp_path / "runs").exists()


def test_the_command_line_beats_a_config_as_windows_saves_it(tmp_path):
    config = tmp_path / "RUN.YAML"
    config.write_bytes("\ufeff# mine\r\n\r\nlr: 1e-4\r\nrun_name: 010\r\nseed: 7\r\nepochs: 2\r\n".encode())
    flags = read(f"--config={config}", "--seed=8", "--max_steps=5")
    assert (flags.lr, flags.run_name, flags.seed, flags.max_steps, flags.epochs) == (1e-4, "010", 8, 5, None)


@pytest.mark.parametrize("text", ["seed: 1\nlrr: 1", "lr: 1\nlr: 2", "seed: 1\nlr: [1]", "seed: 1\n\tlr: 1"])
def test_a_mistake_in_a_config_has_its_line(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match="a.yaml:2: "):
        read(f"--config={tmp_path / 'a.yaml'}")


@pytest.mark.parametrize("text, value", [("2.0", 2), ("1e3", 1000), ("1.5e4", 15000), ("10_000", 10000)])
def test_whole_numbers_however_they_are_written(text, value):
    assert read(f"--max_steps={text}").max_steps == value


ALIASES = (
    "? [&a0 [x, x, x, x], " + ", ".join(f"&a{n + 1} [*a{n}, *a{n}, *a{n}]" for n in range(30)) + "]\n: 1"
)


@pytest.mark.parametrize(
    "flag, text, message",
    [
        ("config", ALIASES, "expected the name of a flag"),
        ("config", "lr: " + "[" * 5000, "nested too deeply"),
        ("config", "# " * 2**20, "larger than 1 MB"),
        ("deepspeed_config", "[" * 50000, "nested too deeply"),
    ],
    ids=["aliases", "deep", "large", "deep JSON"],
)
def test_a_config_that_is_no_config_is_refused(python, tmp_path, flag, text, message):
    (tmp_path / "file").write_text(text)
    python("vanilla", {flag: "file", "accelerator": "cpu"}).wait(20).refused(message)


@pytest.mark.parametrize("text", ["", "---\n# lr: 1\n"])
def test_a_config_with_no_flags_gets_a_warning(tmp_path, text):
    (tmp_path / "file").write_text(text)
    assert "file sets no flags" in precedence.read([f"--config={tmp_path / 'file'}"]).notes[0]


def test_the_reference_of_the_flags_is_current():
    made = subprocess.check_output([sys.executable, ROOT / "docs/make_flags.py"], text=True)
    assert (ROOT / "docs/flags.md").read_text() == made, "run `make docs`"


def test_a_missing_library_is_refused_with_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "fairscale", None)
    with pytest.raises(InputError, match="pip install fairscale"):
        checks.fit_to_ranks(precedence.read(["--strategy=fairscale"]), 1)
    checks.fit_to_ranks(precedence.read(["--strategy=ddp"]), 1)


@pytest.mark.parametrize("strategy, own", [("ddp", []), beyond("fsdp", []), ("fairscale", ["fairscale"])])
def test_a_whole_run_of_vanilla_imports_no_library_that_it_was_not_asked_for(python, tiny, strategy, own):
    need_strategy(strategy)
    flags = tiny | {"strategy": strategy, "batch_size": 24, "stop_after": 2, "wandb": "disabled"}
    log = python("vanilla", flags, env={"PYTHONPROFILEIMPORTTIME": 1}).wait().ok().log
    imported = set(re.findall(r"^import time:.*\| +(\w+)", log, re.MULTILINE))
    assert imported & {"torch", "lightning", "deepspeed", "fairscale", "horovod", "wandb"} == {"torch", *own}


@pytest.mark.parametrize(
    "preset, size, ddp", [("gpt2_124m", "124,475,904", "2.0 GB"), ("gpt_1.3b", "1,315,819,520", "21.1 GB")]
)
def test_a_dry_run_plans_a_preset_without_building_it(shell, tmp_path, preset, size, ddp):
    flags = {"config": ROOT / f"configs/runs/{preset}.yaml", "nodes": 2, "devices": 4, "accelerator": "cpu"}
    limited = 'ulimit -d 2000000; exec "$@"'  # kB: less than the larger model's weights
    log = shell("bash", "-c", limited, "-", ROOT / "vanilla.sh", "--dry_run", *words(flags)).wait().ok().log
    assert f"{size} parameters" in log and "x 8 ranks x" in log
    assert ["ddp", *ddp.split()] in [line.split() for line in log.splitlines()]
    assert not (tmp_path / "runs").exists()


def test_auto_takes_fsdp_for_a_model_that_would_not_fit(train):
    flags = {"layers": 4, "width": 65536, "dry_run": True, "accelerator": "cpu"}
    assert "--strategy=auto is fsdp" in train("vanilla", 2, flags).ok().log


def test_a_dev_run_leaves_nothing(train, tiny, tmp_path):
    assert "5 steps" in train("lightning", 1, tiny, dev=True).ok().log
    assert not list((tmp_path / "runs").iterdir())


def test_a_dev_run_of_a_split_model_validates_on_two_steps_samples(train, tiny):
    flags = tiny | {"dev": True, "global_batch_size": None, "batch_size": 3}
    assert "validating on 6 of" in train("vanilla", 2, flags, tensor_parallel=2).ok().log
    train("vanilla", 1, flags, eval_only=True).refused("--dev", "--eval_only")


def test_a_run_records_its_flags_and_metrics(train, tiny, run):
    train("vanilla", 1, tiny, max_steps=None, epochs=1, log_every=5).ok()
    stored = json.loads((run / "flags.json").read_text())
    assert stored["max_steps"] == -(-stored["run"]["samples"][0] // 24)
    assert stored["layout"]["world_size"] == 1 and stored["versions"]["torch"]
    first, last = rows(run)[0], rows(run)[-1]
    speeds = {"step_ms", "data_ms", "samples_per_s", "tokens_per_s", "peak_memory_mb"}
    assert first.keys() == {"step", "loss", "grad_norm", "lr", "samples"} | speeds
    assert (first["step"], first["samples"], last["step"]) == (5, 120, stored["max_steps"])
    assert last["val_perplexity"] == pytest.approx(2.718281828 ** last["val_loss"])


def test_the_common_flags_fit_the_first_screen_of_help(python):
    lines = python("vanilla", {}, "--help").wait().ok().log.splitlines()
    assert all(flag in "\n".join(lines[:24]) for flag in COMMON) and max(map(len, lines[:20])) <= 80
    assert {"What to train:", "Where and how:"} <= set(lines)


@pytest.mark.parametrize(
    "flags, phrase",
    [
        ({"decay_steps": 2}, "only to --schedule=wsd"),
        ({"keep_best": "val_score"}, "which way is better"),
        ({"keep_best": "val_accuracy"}, "there is no val_accuracy"),
        ({"eval_only": True}, "--eval_only needs"),
        ({"branch_from": "nowhere"}, "neither a run folder"),
        ({"reshard_every": "step", "strategy": "ddp"}, "applies to fsdp"),
    ],
)
def test_a_control_that_cannot_work_is_refused_before_training(train, short, flags, phrase):
    assert "step 1/" not in train("vanilla", 1, short | flags).refused(phrase).log


def test_a_tasks_field_wins_over_our_flag_of_that_name(train, tiny, run, tmp_path):
    task = "from multinode.tasks.gpt import GPTTask\n"
    task += "class Mine(GPTTask):\n    schedule: str = 'a'\n    ema: int = 1"
    (tmp_path / "task.py").write_text(task)
    log = train("vanilla", 1, tiny, task="task.py", schedule="mine", ema=5, stop_after=3).ok().log
    assert "--schedule is the task's own. Our flag of that name stays at cosine." in log
    resumed = precedence.read(["--resume", "--run_name=run", f"--out_dir={run.parent}"])
    assert (resumed.task.schedule, resumed.task.ema, resumed.flags.schedule, resumed.flags.ema) == (
        "mine",
        5,
        "cosine",
        0,
    )
