"""Find out whether an optimizer updates each element of a weight on its own, as a sharded model needs.

Two copies of the optimizer take a few steps: one on small made-up weights, and one on a corner of each.
"""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from multinode.checkpoint.state import whole_shape

SIDE = 128  # some optimizers treat a weight as a matrix only from this size on
STEPS = 3


class Unfit(Exception):
    """The optimizer has made a call that does not work on slices."""


class Watching(TorchFunctionMode):
    """Refuses the calls that do not work on shards, such as a sum over a tensor's elements.

    The trial's result would not reveal all of them. Prodigy's sums, for one, take effect only much later.
    """

    def __init__(self, flat: bool) -> None:
        super().__init__()
        self.flat = flat

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), function.__name__
        only_looks = name.startswith(("new_", "__get"))
        if args and not only_looks and 0 < largest(result) < largest(args[0]):
            raise Unfit(f"it takes {name}() over a tensor's elements")
        if name in ("__getitem__", "__setitem__") and isinstance(args[1], Tensor) and not self.flat:
            raise Unfit("it indexes with a tensor, which torch cannot do on a sharded one")  # as Rprop does
        return result


def largest(value: Any) -> int:
    """The number of elements of a tensor, or of the largest in a list."""
    if isinstance(value, list | tuple):
        return max(map(largest, value), default=0)
    return value.numel() if isinstance(value, Tensor) else 0


def problem(optimizer: Optimizer, flat: bool) -> str | None:
    """Why the optimizer cannot work on slices of weights, or None. ZeRO's slices are `flat` vectors."""

    def corner(tensor: Tensor) -> Tensor:
        part = tensor[tuple(slice((side + 1) // 2) for side in tensor.shape)]
        return part.flatten() if flat else part

    try:
        whole = trial(optimizer, lambda tensor: tensor, flat)
        sliced = trial(optimizer, corner, flat)
    except Unfit as call:
        return str(call)
    except Exception as error:
        return f"a trial step on slices raised {error!r}"
    for (expected, state), (weight, _) in zip(whole, sliced, strict=True):
        for name, value in state.items():
            if isinstance(value, Tensor) and value.numel() > 1 and value.shape != expected.shape:
                return f"its state '{name}' has another shape than the weight"
        if not torch.allclose(weight, corner(expected), rtol=1e-5, atol=1e-6):
            return "in a trial it updated a slice differently from the same part of the whole weight"
    # DeepSpeed replaces any Adagrad by a plain one.
    if flat and isinstance(optimizer, torch.optim.Adagrad) and type(optimizer) is not torch.optim.Adagrad:
        return "DeepSpeed would replace it with torch's own Adagrad"
    return None


def trial(
    optimizer: Optimizer, cut: Callable[[Tensor], Tensor], flat: bool
) -> list[tuple[Tensor, dict[str, Any]]]:
    """Step a copy of the optimizer on what `cut` leaves of made-up weights. Returns each with its state."""
    generator, shapes = torch.Generator().manual_seed(0), made_up_shapes(optimizer)

    def draw(real: Tensor) -> Tensor:
        values = torch.randn(shapes[real], generator=generator, device="cpu")
        return cut(values).contiguous().to("cpu" if real.is_meta else real.device)  # a dry run has no weights

    weights: dict[Tensor, Tensor] = {real: nn.Parameter(draw(real)) for real in shapes}
    copied = copy_onto(optimizer, weights, keep_state=not flat)
    for group in copied.param_groups:
        if group.get("lr") is not None:  # a warm-up may have set it to 0, which would hide any difference
            group["lr"] = 0.1
    for step in range(STEPS):
        for real, weight in weights.items():
            weight.grad = draw(real) * 10**step  # growing gradients set off any clipping
        with Watching(flat):
            copied.step()
    return [(weight.detach(), copied.state.get(weight, {})) for weight in weights.values()]


def made_up_shapes(optimizer: Optimizer) -> dict[Tensor, tuple[int, ...]]:
    """Shapes for the trial's weights. To save time, only the first of each shape in a group is large."""
    shapes = {}
    for group in optimizer.param_groups:
        seen = set()
        for real in group["params"]:
            shape = tuple(min(side, SIDE) for side in whole_shape(real))
            shapes[real] = tuple(min(side, 2) for side in shape) if shape in seen else shape
            seen.add(shape)
    return shapes


def copy_onto(optimizer: Optimizer, weights: dict[Tensor, Tensor], keep_state: bool) -> Optimizer:
    """The same optimizer, over other weights. We cannot know what its constructor takes, so we copy it."""
    copied = object.__new__(type(optimizer))
    # Wherever deepcopy() meets an object whose id is in here, it takes the replacement.
    replacements: dict[int, Any] = {id(real): weight for real, weight in weights.items()}
    replacements[id(optimizer)] = copied
    # Some constructors make state, as Adagrad's does. ZeRO's vectors start without it.
    replacements[id(optimizer.state)] = state = defaultdict[Tensor, Any](dict)
    for real, weight in weights.items() if keep_state else ():
        for name, value in optimizer.state.get(real, {}).items():
            elementwise = isinstance(value, Tensor) and value.dim() and value.shape == real.shape
            state[weight][name] = torch.ones_like(weight) if elementwise else copy.deepcopy(value)
    for name, value in vars(optimizer).items():
        if name.endswith("_hooks"):  # the hooks are meant only for the real steps
            setattr(copied, name, OrderedDict())
        elif name != "step":  # a scheduler wraps step(), and its wrapper would step the original optimizer
            setattr(copied, name, copy.deepcopy(value, replacements))
    return copied
