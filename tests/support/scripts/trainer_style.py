import sys

import common
from transformers import Trainer, TrainerCallback, TrainingArguments


class Faults(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        common.strike(state.global_step + 1)

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            common.report(state.global_step, logs["loss"])


arguments = TrainingArguments(
    "saved",
    use_cpu=True,
    max_steps=common.STEPS,
    save_steps=common.SAVE_EVERY,
    per_device_train_batch_size=common.BATCH,
    learning_rate=0.05,
    logging_steps=1,
    disable_tqdm=True,
    report_to="none",
)
dataset = [{"x": x} for x in common.INPUTS]
trainer = Trainer(common.Model(), arguments, train_dataset=dataset, callbacks=[Faults()])
trainer.train(resume_from_checkpoint="--resume" in sys.argv)
