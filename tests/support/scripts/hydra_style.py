"""A script in the style of a Hydra project. Its checkpoints have names that Hydra cannot parse unquoted."""

import os

import common
import hydra
import torch
import torch.distributed as dist
from hydra.core.config_store import ConfigStore

ConfigStore.instance().store("config", {"rate": 0.05, "ckpt_path": None, "note": ""})


@hydra.main(config_name="config", version_base="1.1")  # which changes to the run's folder
def main(config):
    dist.is_initialized() or dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(common.Model())
    optimizer, done = torch.optim.SGD(model.parameters(), lr=config.rate), 0
    if config.ckpt_path:
        done, weights = torch.load(config.ckpt_path)
        model.load_state_dict(weights)
    for step in range(done + 1, common.STEPS + 1):
        common.strike(step)
        loss = model(common.batch(step))["loss"]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        common.report(step, loss.detach())
        if step % common.SAVE_EVERY == 0 and dist.get_rank() == 0:
            torch.save((step, model.state_dict()), f"epoch=0-step={step}.ckpt")
    print(f"note {config.note} in {os.path.basename(os.getcwd())}\n", end="")


main()
dist.destroy_process_group()
