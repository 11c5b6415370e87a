"""The gpt task, which says how many weights ZeRO stage 3 has gathered one by one, outside its passes."""

from deepspeed.runtime.zero import Init

from multinode.tasks.gpt import GPTTask

GATHERED = []


def all_gather(self, weights, *more, gather=Init._all_gather, **options):
    GATHERED.extend(weights)
    return gather(self, weights, *more, **options)


class Gathering(GPTTask):
    def build_model(self):
        Init._all_gather = all_gather
        model = super().build_model()
        model.register_forward_pre_hook(lambda *_: print(f"{len(GATHERED)} weights gathered", flush=True))
        return model
