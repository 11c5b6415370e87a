"""A script for transformers' Trainer, with dropout, accumulation, and an evaluation after each epoch.

Most flags go to TrainingArguments. FAULT=SIGTERM:rank:step strikes once as that step begins, and
FAULT=writing:rank:step kills the rank while the Trainer writes that step's checkpoint.
"""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
import yaml

from multinode.hf import Autosave, Checkpoints, join


def parse(value):
    return value if value == "no" else yaml.safe_load(value)


KIND, RANK, STEP = os.environ.get("FAULT", "none:0:0").split(":")
options = {name[2:]: parse(value) for name, value in (word.split("=") for word in sys.argv[1:])}
job = join(accelerator=options.pop("accelerator", "cpu"), devices=options.pop("devices", None))


def strike(step, number):
    if (job.rank, step) == (int(RANK), int(STEP)) and not Path("struck").exists():
        Path("struck").touch()
        os.kill(os.getpid(), number)


class Report(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if KIND.startswith("SIG"):
            strike(state.global_step + 1, signal.Signals[KIND])

    def on_log(self, args, state, control, logs, **_):
        for name in logs.keys() & {"loss", "eval_loss"}:
            job.say(f"result {state.global_step} {name}: {logs[name]}")


def save_or_die(value, path, save=torch.save, **options):
    if KIND == "writing" and "rng_state" in str(path):
        Path(path).touch()
        while job.rank and not Path(path).with_name("trainer_state.json").exists():
            pass
        strike(trainer.state.global_step, signal.SIGKILL)
    save(value, path, **options)


torch.save = save_or_die
folder, minutes = options.pop("folder", "run"), options.pop("minutes", None)
settings = {"output_dir": f"models/{folder}", "num_train_epochs": 3, "learning_rate": 1e-2}
settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "eval_strategy": "epoch"}
settings |= {"logging_steps": 1, "disable_tqdm": True, "report_to": [], "dataloader_pin_memory": False}
args = transformers.TrainingArguments(**settings | options)

if "NUMPY_RATE" in os.environ:
    args.learning_rate = np.float64(args.learning_rate)
torch.manual_seed(0)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (40, 8))]
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, attention_dropout=0.2, **sizes))
autosave = Autosave(Checkpoints(job, f"runs/{folder}", minutes=minutes))
trainer = transformers.Trainer(
    model, args, train_dataset=rows[:32], eval_dataset=rows[32:], callbacks=[autosave, Report()]
)
trainer.train(resume_from_checkpoint=None if "FROM_SCRATCH" in os.environ else autosave.latest())
job.say(f"result at the end: {sum(weight.double().sum().item() for weight in model.parameters())}")
job.finish()
