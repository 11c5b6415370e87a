"""Stands in for the Job of a single process, for tests that start no ranks."""

import torch


class OneRank:
    rank, world_size, device = 0, 1, torch.device("cpu")

    def __init__(self):
        self.said, self.marks = [], []

    def say(self, text):
        self.said.append(text)

    def mark(self, phase, slow=False):
        self.marks.append(slow)

    def gather(self, value):
        return [value]

    def once(self, work):
        return work()
