"""Step 0 is transformers' model, the export is the run's, and a tuned model stops."""

import json
import resource
import signal

import peft
import pytest
import torch
from chats import SPECIAL, answer, random_model, save, save_model, user
from harness import beyond, column, rows, sample
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from multinode.checkpoint import load
from multinode.errors import JobError
from multinode.tasks.hf import HFTask
from multinode.tools import export, generate

CHATS = [[user(f"Is {number} small?"), answer("Yes")] for number in range(8)]
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
FAMILIES = {
    "llama": {},
    "mistral": {},
    "qwen2": {},
    "qwen3": {},
    "gemma2": {},
    "gemma3_text": {},
    "phi3": {},
    "gpt2": {},
    "gpt_neox": {},
    "mixtral": EXPERTS,
    "gpt_oss": EXPERTS,
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16, "output_router_logits": True},
}


@pytest.fixture
def flags(tmp_path):
    data = save(tmp_path / "a.jsonl", ({"messages": chat} for chat in CHATS))
    flags = {"task": "hf", "model": tmp_path / "base", "data": data, "val_data": data, "seq_len": 96}
    return flags | {"batch_size": 2, "max_steps": 3, "warmup_steps": 0, "lr": 0.01, "accelerator": "cpu"}


@torch.no_grad()
def loss_of(folder):
    """By transformers or peft alone. Each answer has the same length, and ends before the last newline."""
    adapter = (folder / "adapter_config.json").exists()
    model = (
        (peft.AutoPeftModelForCausalLM if adapter else AutoModelForCausalLM).from_pretrained(folder).eval()
    )
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        CHATS, return_dict=True, return_tensors="pt"
    )
    logits, targets = model(ids["input_ids"]).logits[:, -6:-2], ids["input_ids"][:, -5:-1]
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    return pytest.approx(loss.item(), abs=2e-5)


EVERY = [(family, tied, rank) for family in FAMILIES for tied in (True, False) for rank in (0, 4)]


@pytest.mark.parametrize(
    "family, tied, rank", sample(EVERY, lambda *case: case in [("qwen3_moe", False, 0), ("gpt_oss", True, 4)])
)
def test_step_0_is_transformers_model_and_the_export_is_the_runs(train, flags, run, family, tied, rank):
    base = save_model(
        flags["model"], model=random_model(family, tie_word_embeddings=tied, **FAMILIES[family])
    )
    train("vanilla", 1, flags, lora_rank=rank).ok()
    first, last = column(run, "val_loss")
    assert first == loss_of(base) and last < first - 0.05
    for merge in {False, bool(rank)}:
        export.main(run, run / f"merge={merge}", merge)
        assert last == loss_of(run / f"merge={merge}")


@pytest.mark.parametrize(
    "family, words", [("gpt_oss", ["No term", "leaves the experts"]), ("qwen3_moe", ["the curve depends"])]
)
def test_the_plan_says_what_happens_to_the_experts(flags, family, words):
    base = save_model(flags["model"], model=random_model(family, **FAMILIES[family]))
    task = HFTask(model=str(base), data=flags["data"], lora_rank=2)
    assert all(word in " ".join(task.describe(task.build_model(), False)) for word in words)


def untie_in_the_file_alone(base):
    save_model(base, model=random_model(tie_word_embeddings=False))
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))


def test_a_head_in_the_file_wins_over_the_config_and_the_best_step_is_exported(train, flags, run, capsys):
    untie_in_the_file_alone(flags["model"])
    other = save(run.parents[1] / "b.jsonl", [{"messages": [user("Is 1 small?"), answer("Yak")]}] * 8)
    train("vanilla", 1, flags, data=other, max_steps=30, eval_every=2, keep_best="val_loss").ok()
    first, *later = (row for row in rows(run) if "val_loss" in row)
    best = min(later, key=lambda row: row["val_loss"])
    assert first["val_loss"] == loss_of(flags["model"]) and best["step"] < 30
    export.main(run, None, merge=False)
    assert f"step {best['step']}, the best by val_loss" in capsys.readouterr().out
    assert best["val_loss"] == loss_of(run / f"export/step_{best['step']}")


def never_saw_the_closing_token(base, tied):
    model = random_model(tie_word_embeddings=tied)
    with torch.no_grad():
        model.lm_head.weight[2 : len(SPECIAL)] = model.lm_head.weight[2].clone()
    return save_model(base, model=model)


@pytest.mark.parametrize(
    "tied, strategy, ranks",
    [(True, "ddp", 1), beyond(True, "fsdp", 2), beyond(False, "deepspeed_stage_3", 2)],
)
def test_lora_learns_to_stop_at_a_token_that_its_base_never_saw(
    train, flags, run, capsys, tied, strategy, ranks
):
    never_saw_the_closing_token(flags["model"], tied)
    train("vanilla", ranks, flags, strategy=strategy, lora_rank=4, max_steps=60).ok()
    assert rows(run)[-1]["val_loss"] < 0.1  # one of seven equal tokens would cost a quarter of log(7)
    generate.main(run, "Is 3 small?", tokens=20, temperature=0, top_k=0, seed=0, chat=True, tokenizer=None)
    assert capsys.readouterr().out == "Yes\n"
    for merge in (False, True):
        export.main(run, out := run / f"merge={merge}", merge)
        assert rows(run)[-1]["val_loss"] == loss_of(out)
    tokenizer = AutoTokenizer.from_pretrained(out)
    prompt = tokenizer.apply_chat_template(CHATS[3][:1], add_generation_prompt=True, return_tensors="pt")
    said = AutoModelForCausalLM.from_pretrained(out).generate(**prompt, max_new_tokens=20)
    assert tokenizer.decode(said[0]).endswith("assistant\nYes<end>")


def test_text_gets_no_adapter_on_the_output_layer_nor_does_its_run_later(train, flags, run, tmp_path):
    never_saw_the_closing_token(flags["model"], tied=True)
    text = save(tmp_path / "text.jsonl", [{"text": "Hi"}] * 8)
    train("vanilla", 1, flags, data=text, val_data=text, lora_rank=2, stop_after=1).ok()
    train("vanilla", 1, flags, resume=True, new_data=True, lora_output=True).refused("would change the model")
    train("vanilla", 1, flags, resume=True, new_data=True).ok()
    assert not [name for name in load.weights_in(run / "checkpoints/step_3") if "lm_head" in name]


def test_a_run_from_before_the_flags_for_the_output_layer_keeps_its_model(train, flags, run):
    untie_in_the_file_alone(base := flags["model"])
    weights = load_file(base / "model.safetensors")
    weights["lm_head.weight"][2:9] = weights["lm_head.weight"][2].clone()
    save_file(weights, base / "model.safetensors")
    train("vanilla", 1, flags, lora_rank=2, lora_output=False, own_output=False, stop_after=1).ok()
    stored = json.loads((run / "flags.json").read_text())
    del stored["lora_output"], stored["own_output"]
    (run / "flags.json").write_text(json.dumps(stored))
    export.main(run, None, merge=True)
    flags |= {"lora_rank": 2, "run_name": "second", "init_from": run}
    train("vanilla", 1, flags, lora_output=True).refused("--lora_output=false")
    train("vanilla", 1, flags).ok()
    train("vanilla", 1, {"resume": True, "accelerator": "cpu"}).ok()
    assert not [name for name in load.weights_in(run / "checkpoints/step_3") if "lm_head" in name]


def test_adapters_on_whole_weights_are_merged_and_a_full_disk_leaves_nothing(train, flags, run, tmp_path):
    task = HFTask(model=str(save_model(flags["model"])), lora_rank=2)
    start = {name: 0.8 * tensor for name, tensor in task.build_model().state_dict().items()}
    save_file(start, tmp_path / "start.safetensors")
    train("vanilla", 1, flags, lora_rank=2, init_from=tmp_path / "start.safetensors").ok()

    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(JobError, match="cannot export to .*free space"):
            export.main(run, run / "out/tuned", merge=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list((run / "out").iterdir())

    for merge in (False, True):
        export.main(run, run / f"merge={merge}", merge)
        assert rows(run)[-1]["val_loss"] == loss_of(run / f"merge={merge}")
