"""The rules of a simulated GPU. simulated_cuda.py makes it look like CUDA, and runs a script on it.

Every tensor is a real CPU tensor, whose storage is tagged with its place. What torch's C++ makes from
nothing, such as DDP's buckets, has no place until it is written from a tensor that has one.
"""

import contextlib
import inspect
import threading
import traceback

import torch
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

DEVICE, HOST = "device", "host"

# The waits that a library makes in every step and has no switch for, by file and function.
ALLOWED_WAITS = {
    "fairscale/optim/oss.py": {
        "clip_grad_norm",  # decides on the host whether to clip
        "_broadcast_params",  # lets the optimizer finish before it sends the new weights
    },
    "deepspeed/runtime/utils.py": {
        "is_invalid_grad_norm",  # decides on the host whether to skip the step
        "mask_nan_or_inf_with_val_inplace",  # sends the constant -1 over with a blocking copy
    },
    "deepspeed/runtime/zero/stage_1_and_2.py": {
        "independent_gradient_partition_epilogue",  # the price of overlap_comm, after each backward pass
    },
    "deepspeed/runtime/zero/stage3.py": {
        "independent_gradient_partition_epilogue",  # lets the reductions finish after each backward pass
        "get_grad_norm_direct",  # sends the constant -1 over with a blocking copy
    },
}
# A wait in these files is blamed on their caller.
GO_BETWEENS = (f"{torch.__path__[0]}/", __file__.removesuffix(".py"), "cuda_accelerator.py")

# Beside the pointwise operations, these take a host tensor of no dimensions as a plain number.
TAKE_NUMBERS = ("_foreach_", "fill_", "masked_fill", "index_fill")
COPIES = ("copy_", "_to_copy")
INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")


class DeviceError(RuntimeError):
    """On a GPU, this would have crashed, or trained something else, or trained slowly."""


def storage(tensor):
    while is_traceable_wrapper_subclass(tensor):  # such as a DTensor, which is where its shard is
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor.untyped_storage()


def place(tensor):
    return getattr(storage(tensor), "place", None)


def put(tensor, where):
    if where and storage(tensor).device.type != "meta":
        storage(tensor).place = where
    return tensor


def tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class Asked(threading.local):
    """The place that the running call has named. Torch itself is only ever told "cpu"."""

    place = None

    @contextlib.contextmanager
    def __call__(self, where):
        before, self.place = self.place, where
        try:
            yield
        finally:
            self.place = before


class Steps:
    """Only at its end is it known whether a step logs, so its waits are collected and judged then."""

    def __init__(self):
        self.number, self.excused, self.waits = None, True, []

    def begin(self, number):
        if number == self.number:
            return
        if not self.excused:
            if self.waits:
                found = "\n".join(dict.fromkeys(self.waits))
                raise DeviceError(f"step {self.number} logs nothing, but waits for the device:\n{found}")
            print(f"Step {self.number} did not wait for the device.\n", end="", flush=True)
        # A launch's first step may wait, since the libraries finish setting up in it.
        self.number, self.excused, self.waits = number, self.number is None, []

    def wait(self, what):
        streams.seen_by_host = streams.updates
        if self.excused or threading.current_thread() is not threading.main_thread():
            return
        for frame, line in traceback.walk_stack(inspect.currentframe()):
            file, function = frame.f_code.co_filename, frame.f_code.co_name
            if not any(part in file for part in GO_BETWEENS):
                if function not in ALLOWED_WAITS.get(file.rpartition("site-packages/")[2], ()):
                    self.waits.append(f"{what} in {function}(), {file}:{line}")
                return


class Streams:
    """The optimizer writes the weights on the default stream. Another may gather them only after a wait."""

    default = current = None
    updates = seen_by_host = 0

    def count_update(self, *_):
        self.updates += 1

    def updates_before(self, stream):
        return self.updates if stream is self.default else max(stream.updates, self.seen_by_host)

    def check_gather(self):
        if self.updates_before(self.current or self.default) < self.updates:
            raise DeviceError("a side stream gathers weights, and has not waited for the optimizer")


asked, steps, streams = Asked(), Steps(), Streams()
generator = torch.Generator()  # the device's own
UNSEEDED = {generator.initial_seed(), torch.initial_seed()}


class Rules(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        if any(map(is_traceable_wrapper_subclass, tensors(args, kwargs))):
            return NotImplemented  # a DTensor goes first, and comes back here with its shard
        if "allgather" in name:
            streams.check_gather()
        named = dict(zip((one.name for one in operation._schema.arguments), args, strict=False)) | kwargs
        changed = [one.name for one in operation._schema.arguments if one.is_write]
        written = tensors([named.get(key) for key in changed])
        places = {place(tensor) for tensor in tensors(args, kwargs)}
        where = asked.place or (DEVICE if DEVICE in places else HOST if HOST in places else None)

        if name in COPIES:
            if {DEVICE, HOST} <= places | {where} and not named.get("non_blocking"):
                steps.wait("a blocking copy")
        elif DEVICE in places:
            if HOST in places:
                refuse_mixture(operation, name, named, written)
            if reads_values(operation, name, named):
                steps.wait(str(operation))

        draws = torch.Tag.nondeterministic_seeded in operation.tags
        with drawing(operation, where, named.get("generator")) if draws else contextlib.nullcontext():
            result = operation(*args, **kwargs)
        for tensor in tensors(result, written):
            put(tensor, place(tensor) or where)
        return result


def refuse_mixture(operation, name, named, written):
    if name in INDEXING and place(named["self"]) == DEVICE:  # torch sends the indices over
        if any(place(index) == HOST for index in tensors(named["indices"])):
            steps.wait(f"{operation} with indices on the host")
        return
    takes_numbers = torch.Tag.pointwise in operation.tags or name.startswith(TAKE_NUMBERS)
    for tensor in tensors(named):
        is_number = takes_numbers and not tensor.dim() and not any(tensor is one for one in written)
        if place(tensor) == HOST and not is_number:
            raise DeviceError(
                f"{operation} got tensors of two devices: one of shape {tuple(tensor.shape)} is on the host"
            )


def reads_values(operation, name, named):
    """Whether the host needs the values to go on: for a number, or for the shape of the result."""
    if name == "index":
        return any(index.dtype == torch.bool for index in tensors(named["indices"]))
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))


@contextlib.contextmanager
def drawing(operation, where, own):
    """Lend the device's state to the CPU's generator, and see afterwards whether anything was drawn."""
    if own and where == DEVICE:
        raise DeviceError(f"{operation} got tensors of two devices: its generator is on the host")
    source, host = own or torch.default_generator, torch.get_rng_state()
    if where == DEVICE:
        source.set_state(generator.get_state())
    before = source.get_state()
    try:
        yield
        # Attention counts as a random operation even when it has no dropout.
        if source.initial_seed() in UNSEEDED and not torch.equal(before, source.get_state()):
            whose = "a generator of its own" if own else f"the {where or HOST}'s generator"
            raise DeviceError(f"{operation} draws from {whose}, which was never seeded")
    finally:
        if where == DEVICE:
            generator.set_state(source.get_state())
            source.set_state(host)
