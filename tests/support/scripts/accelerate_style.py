import sys

import common
import torch
from accelerate import Accelerator

accelerator, model, done = Accelerator(), common.Model(), 0
accelerator.print("precision", accelerator.mixed_precision)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.05))
if "--resume" in sys.argv:
    accelerator.load_state(sys.argv[-1])
    done = int(sys.argv[-1].rpartition("_")[2])
for step in range(done + 1, common.STEPS + 1):
    common.strike(step)
    loss = model(common.batch(step))["loss"]
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
    common.report(step, loss.detach())
    if step % common.SAVE_EVERY == 0:
        accelerator.save_state(f"saved_{step}")
accelerator.end_training()
