"""A task that adds LoRA by itself."""

import peft

from multinode.tasks.hf import HFTask


class OwnLora(HFTask):
    own_rank: int = 4

    def build_model(self):
        config = peft.LoraConfig(r=self.own_rank, target_modules=["q_proj", "v_proj"])
        return peft.get_peft_model(super().build_model(), config)

    def optimizer(self, groups, lr):
        print(
            f"frozen: {self.layer.base_layer.weight.dtype}, trained: {groups[0]['params'][0].dtype}",
            flush=True,
        )

    def blocks(self, model):
        self.layer = model.base_model.model.model.layers[0].self_attn.q_proj
        return super().blocks(model)
