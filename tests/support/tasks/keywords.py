"""The gpt task, whose blocks are called with a keyword and no positional argument."""

from multinode.tasks.gpt import GPTTask


class Keywords(GPTTask):
    def build_model(self):
        model = super().build_model()
        for block in model.blocks:
            block.register_forward_pre_hook(lambda _, args, kwargs: ((), {"x": args[0]}), with_kwargs=True)
        return model
