"""A rank's peak memory and a node's traffic, from a trace and from what the strategy holds and sends."""

from multinode.recipe.flags import Flags, batch
from multinode.recipe.planning.tracing import Trace
from multinode.strategies.layout import Layout

USABLE = 0.9  # of a GPU's memory; CUDA, NCCL and fragments take the rest


def state_bytes(trainable: int, frozen: int, ranks: int, node: int) -> dict[str, float]:
    """A device's fp32 weights, gradients and two moments of AdamW, at 4 bytes each."""
    everything = 16 * trainable + 4 * frozen
    weights = 4 * (trainable + frozen)
    return {
        "ddp": everything,
        "horovod": everything,
        "fairscale": weights + 4 * trainable + 8 * trainable / ranks,  # gradients accumulate whole
        # These two keep a second copy of their own share of the weights.
        "deepspeed_stage_1": weights + 4 * trainable + 12 * trainable / ranks,
        "deepspeed_stage_2": weights + 16 * trainable / ranks,
        "deepspeed_stage_2_offload": weights,
        "deepspeed_stage_3": everything / ranks,
        "deepspeed_stage_3_offload": 0,
        "fsdp": everything / ranks,
        "fsdp --hybrid_shard": everything / node,
    }


def peak_memory(
    trace: Trace, flags: Flags, layout: Layout, strategy: str, stage: int = 0, scale: float = 1
) -> float:
    """A rank's peak memory in bytes. `scale` is the real batch size divided by the traced one."""
    passes, size, trained = (
        batch.accumulation(flags, layout.data),
        4 if flags.precision == "fp32" else 2,
        trace.trained,
    )
    by_fsdp = strategy == "fsdp" or layout.splits_model
    shards = layout.shard if by_fsdp else 1
    average = 4 * trained * bool(flags.ema) / (layout.world_size if "stage_3" in strategy else shards)
    if not by_fsdp:
        state = state_bytes(trained, trace.frozen // 4, layout.world_size, 1)[strategy] + average
        if flags.hybrid_shard:  # ZeRO-3 keeps a second copy of the weights in each node
            state += (4 * trained + trace.frozen) / len(layout.nodes[0])
        # With one rank and one pass, the gradients are allocated only as the activations are freed.
        if layout.world_size == passes == 1 and strategy == "ddp":
            return state - 4 * trained + max(scale * live + sum(rest) for live, *rest in trace.moments)
        return state + max(scale * live + casts for live, casts, *_ in trace.moments)

    whole = flags.reshard_every == "step" or layout.pipeline > 1
    state = (12 * trained + trace.frozen) / shards + average
    if whole:  # the gathered weights, and gradients that accumulate in fp32
        state += size * trained + trace.frozen
    else:  # the root's weights, and those of this block and the next
        state += size * (trace.root + 2 * trace.block)
    waiting = min(passes, layout.pipeline - stage) - 1  # batches whose backward pass is still to come
    buffers = 2 * passes * trace.sent
    peaks = []
    for live, _, root, blocks in trace.moments:
        if whole and passes > 1:
            gradients = 4.0 * trained
        else:
            gradients = (4 * trained if passes > 1 else blocks) / shards + root * size / 4
        # A block's gradient is copied to one fp32 buffer, which lives while the next block's is computed.
        reducing = (size + 4) * trace.block * bool(blocks) * (not whole)
        peaks.append(scale * (live + waiting * trace.kept) + gradients + reducing)
    largest = max(trace.root, trace.block)
    at_the_end = 4 * trained * (1 if whole else 1 / shards) + (size * (not whole) + 4) * largest
    return state + scale * buffers + max(*peaks, at_the_end)


def traffic(traces: list[Trace], flags: Flags, layout: Layout, strategy: str, scale: float = 1) -> float:
    """The bytes that the busiest node sends and receives in a step, if collectives go round a ring."""
    node, passes = len(layout.nodes[0]), batch.accumulation(flags, layout.data)
    if len(layout.nodes) == 1:
        return 0
    trained, frozen = max(trace.trained for trace in traces), max(trace.frozen for trace in traces)
    gradient = trained * (2 if flags.reduce_dtype == "bf16" else 4)
    weights = trained * (4 if flags.precision == "fp32" or strategy != "fsdp" else 2) + frozen
    copies = layout.data * layout.context

    def ring(size: float, ranks: int, stride: int) -> float:
        """An all-gather or a reduce-scatter, in each of the `stride` groups that interleave."""
        return 2 * size * (ranks - 1) / ranks * min(stride, node) * bool(node % (ranks * stride))

    if strategy in ("ddp", "horovod", "fsdp"):
        shards = layout.shard if strategy == "fsdp" else 1
        once = flags.reshard_every == "step" or layout.pipeline > 1
        total = ring(weights + gradient if once else passes * (2 * weights + gradient), shards, layout.tensor)
        total += ring(2 * gradient / shards, copies // shards, shards * layout.tensor)
    elif "stage_3" in strategy:
        total = ring(passes * ((1 if flags.hybrid_shard else 2) * weights + gradient), copies, 1)
    else:  # these reduce the gradients, stage 2 after every pass, and then gather the new weights
        total = ring(2 * gradient * (passes if "stage_2" in strategy else 1) + 4 * trained, copies, 1)
    stage_ranks = layout.world_size // layout.pipeline
    neighbours = min(2, layout.pipeline - 1, len(layout.nodes) - 1)
    total += 2 * passes * scale * traces[0].sent * min(node, stage_ranks) * neighbours
    away = 1 - min(1, node / (layout.tensor * layout.context))  # the share of a context group on other nodes
    return total + 2 * passes * scale * traces[0].exchanged * node * away


def in_units(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
