import sys

import common
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(common.Model())
optimizer, done = torch.optim.SGD(model.parameters(), lr=0.05), 0
if "--resume" in sys.argv:
    done, weights = torch.load("saved")
    model.load_state_dict(weights)
for step in range(done + 1, common.STEPS + 1):
    common.strike(step)
    loss = model(common.batch(step))["loss"]
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    common.report(step, loss.detach())
    if step % common.SAVE_EVERY == 0 and dist.get_rank() == 0:
        torch.save((step, model.state_dict()), "saved")
dist.destroy_process_group()
