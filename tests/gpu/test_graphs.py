"""What torch.compile captures of the built-in tasks. On a GPU, each further graph costs time on the host."""

import functools

import pytest
import torch
from harness import BUILT_IN, beyond, words

from multinode.recipe.flags import precedence
from multinode.tasks.module import TaskModule
from multinode.tasks.weights import build_model


def six_steps(monkeypatch, flags, whole):
    """The step in which each graph was compiled, and for each graph that the last step ran, its weights."""
    compiled, calls, step = [], [], 0

    def backend(graph, inputs):
        weights = sum(isinstance(value, torch.nn.Parameter) for value in inputs)
        compiled.append((step, weights))
        return lambda *inputs: calls.append(weights) or graph(*inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    task = precedence.read(words(flags)).task
    task.prepare()
    samples = task.datasets()[0]
    module = TaskModule(task, build_model(task, 0), 0, compile=True, compile_whole=whole)
    module.materialize(torch.device("cpu"))
    for step in range(1, 7):
        calls.clear()
        module(task.collate([samples[(2 * step + place) % len(samples)] for place in range(2)])).backward()
    return compiled, calls, len(list(module.parameters()))


@pytest.mark.parametrize(
    "built_in",
    [name if name in ("llama", "images", "hf_chats") else beyond(name) for name in BUILT_IN],
    indirect=True,
)
def test_a_small_model_is_one_graph_that_is_compiled_once(monkeypatch, built_in):
    compiled, calls, weights = six_steps(monkeypatch, built_in, whole=True)
    # The loss in chunks takes the output layer's weight itself, and has a graph before and after the model's.
    assert len(calls) == (1 if built_in.get("task") == "images" else 3)
    assert [count for count in calls if count] in ([weights], [weights - 1])
    assert [step for step, count in compiled if count] == [1]
    # The number of trained tokens in a batch of chats varies, which those two small graphs learn once.
    assert max(step for step, _ in compiled) == (2 if "chats" in str(built_in.get("data")) else 1)


@pytest.mark.parametrize("built_in", ["gpt2"], indirect=True)
def test_with_a_small_vocabulary_the_loss_is_in_that_graph(monkeypatch, built_in):
    compiled, calls, weights = six_steps(monkeypatch, built_in | {"vocab_size": 256}, whole=True)
    assert (compiled, calls) == ([(1, weights)], [weights])


@pytest.mark.parametrize("built_in", ["gpt2"], indirect=True)
def test_the_blocks_of_another_model_share_one_graph(monkeypatch, built_in):
    compiled, calls, _ = six_steps(monkeypatch, built_in | {"layers": 3}, whole=False)
    assert compiled.count((1, 12)) == 1 and calls.count(12) == 3
    assert {step for step, _ in compiled} == {1}
