"""The gpt task, whose batch is made of classes that cannot be rebuilt from their items."""

from multinode.tasks.gpt import GPTTask


class Windows(list):
    def __init__(self, windows, *, first):
        super().__init__([windows])
        self.first = first


class Parts(dict):
    """Rebuilt as Parts(items), it would lose its attribute without an error."""


class OwnBatch(GPTTask):
    def collate(self, samples):
        windows = super().collate(samples)
        batch = Parts(windows=Windows(windows, first=windows[:, :1].clone()))
        batch.last = windows[:, -1:].clone()
        return batch

    def windows(self, batch):
        (windows,) = batch["windows"]
        assert windows.device == batch.last.device == batch["windows"].first.device
        return windows

    def tokens(self, batch):
        return super().tokens(self.windows(batch))

    def loss(self, model, batch):
        return super().loss(model, self.windows(batch))

    def pipeline_input(self, batch):
        return super().pipeline_input(self.windows(batch))

    def pipeline_loss(self, output, batch):
        return super().pipeline_loss(output, self.windows(batch))
