"""Read a DeepSpeed JSON file. What it says about training becomes flags, so every strategy agrees on it."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from multinode.errors import InputError
from multinode.files import read_config_text
from multinode.recipe.flags import Flags, parsing
from multinode.recipe.flags.settings import Settings
from multinode.strategies.deepspeed import preset_file

FLAGS = {
    "train_micro_batch_size_per_gpu": "batch_size",
    "train_batch_size": "global_batch_size",
    "gradient_clipping": "grad_clip",
    "optimizer.params.lr": "lr",
    "optimizer.params.betas.0": "beta1",
    "optimizer.params.betas.1": "beta2",
    "optimizer.params.eps": "eps",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "lr",
    "scheduler.params.warmup_num_steps": "warmup_steps",
    "scheduler.params.total_num_steps": "max_steps",
}
PRECISIONS = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "amp": "fp16", "torch_autocast": None}
# These keys are not passed on to DeepSpeed, since our scripts do that work alike for every strategy.
OURS = {key.partition(".")[0] for key in FLAGS} | {"gradient_accumulation_steps", "wandb", *PRECISIONS}
ZERO = "zero_optimization"


def path_of(flags: Flags) -> Path:
    return flags.deepspeed_config or preset_file(flags.strategy)


def for_engine(flags: Flags) -> dict[str, Any]:
    """What DeepSpeed is given."""
    config = {key: value for key, value in read(flags).items() if key not in OURS}
    config |= {
        "train_micro_batch_size_per_gpu": flags.batch_size,
        "train_batch_size": flags.global_batch_size,
    }
    config[ZERO]["stage"] = config[ZERO]["stage"] or 1  # stage 1 computes the same as 0 in less memory
    config |= {"communication_data_type": "bf16"} if flags.reduce_dtype == "bf16" else {}
    return config | {"gradient_clipping": flags.grad_clip}


def like_preset(flags: Flags) -> str:
    """The DeepSpeed preset that needs as much GPU memory as this configuration does, or more."""
    zero = for_engine(flags)[ZERO]
    optimizer, weights = (lookup(zero, f"offload_{part}.device") == "cpu" for part in ("optimizer", "param"))
    offloads = (optimizer or zero.get("cpu_offload")) and (
        zero["stage"] == 2 or (zero["stage"] == 3 and weights)
    )
    return f"deepspeed_stage_{zero['stage']}{'_offload' if offloads else ''}"


def leaves_hybrid_open(flags: Flags) -> bool:
    """Whether this is stage 3 without offloading, and the file leaves hybrid sharding (hpZ) unset."""
    return like_preset(flags) == "deepspeed_stage_3" and "zero_hpz_partition_size" not in read(flags)[ZERO]


def loss_scaling(flags: Flags) -> dict[str, Any]:
    """The Scaler's options that the file has."""
    config = read(flags) if flags.deepspeed_config else {}
    found = {
        key: lookup(config, f"fp16.{key}")
        for key in ("loss_scale", "initial_scale_power", "loss_scale_window")
    }
    for key, value in found.items():
        if value is not None and not (
            isinstance(value, int | float) and 0 <= value <= (64 if "power" in key else 1e30)
        ):
            raise InputError(
                f"{path_of(flags)}: fp16.{key}={value!r} is not a number that a loss scale can have"
            )
    power = 16 if found["initial_scale_power"] is None else found["initial_scale_power"]
    return {
        "initial": float(found["loss_scale"] or 2**power),
        "window": int(found["loss_scale_window"] or 0) or 2000,
    }


def read(flags: Flags) -> dict[str, Any]:
    path = path_of(flags)

    def section(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise InputError(f"{path}: {twice[0]} is set twice")
        # In Hugging Face's files, "auto" means that the flags decide, so such a key is left out.
        return {key: value for key, value in pairs if value != "auto"}

    try:
        config = json.loads(read_config_text(path), object_pairs_hook=section)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not valid JSON: {error.msg}") from None
    # A number with thousands of digits raises the ValueError.
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}: nested too deeply, or not valid JSON: {error}") from None
    if not isinstance(config, dict) or not isinstance(config.setdefault(ZERO, {}), dict):
        raise InputError(f'{path}:1: expected an object such as {{"{ZERO}": {{"stage": 2}}}}')
    spelled = flags.strategy.split("_")
    config[ZERO].setdefault("stage", int(spelled[2]) if spelled[1:] else 2)
    return config


def lookup(config: Any, key: str) -> Any:
    for word in key.split("."):
        config = dict(zip("01", config, strict=False)) if isinstance(config, list) else config
        config = config.get(word) if isinstance(config, dict) else None
    return None if config == "auto" else config


def adopt(settings: Settings, world_size: int) -> Settings:
    """Take the file's values for the flags that the user left alone, and refuse any that contradict."""
    flags, config, path = replace(settings.flags), read(settings.flags), path_of(settings.flags)
    refuse_unsupported(config, flags)
    if lookup(config, "scheduler"):
        settings = settings.with_notes(
            f"The scheduler in {path} sets only the peak lr and the numbers of steps."
        )
    if config[ZERO]["stage"] == 0:
        settings = settings.with_notes(
            f"The stage 0 of {path} runs as stage 1, which computes the same in less memory."
        )
    if lookup(config, "fp16.enabled") or lookup(config, "amp.enabled"):
        loss_scaling(flags)
        settings = settings.with_notes(
            f"The loss scale is dynamic. {path} sets only its initial value and its window."
        )
    if settings.stored and (settings.restarted or "deepspeed_config" not in settings.given):
        # The run took the file's values when it began, and its flags or ranks may have changed since.
        return settings
    options = parsing.options(Flags)
    sources = {name: f"--{name}={getattr(flags, name)}" for name in settings.given & options.keys()}
    sources = {name: text for name, text in sources.items() if getattr(flags, name) != "auto"}
    if "epochs" in sources:
        sources["max_steps"] = sources["epochs"]

    def take(name: str, value: Any, key: str) -> None:
        entry = f"{key}={json.dumps(lookup(config, key))}"
        value = options[name].parse(parsing.Typed(str(value), f"{path}: {key} stands for "))
        if name in sources and getattr(flags, name) != value:
            raise InputError(
                f'{path}: {entry} contradicts {sources[name]}. Drop one, or write "auto" in the file.'
            )
        sources.setdefault(name, entry)
        setattr(flags, name, value)

    for key, name in FLAGS.items():
        if (value := lookup(config, key)) is not None:
            take(name, value, key)
    autocast = (
        "fp16"
        if str(lookup(config, "torch_autocast.dtype")).removeprefix("torch.") in ("fp16", "float16", "half")
        else "bf16"
    )
    enabled = {f"{key}.enabled": value or autocast for key, value in PRECISIONS.items()}
    switches = {key: lookup(config, key) for key in enabled}
    for key, value in enabled.items():
        if switches[key]:
            take("precision", value, key)
        ruled_out = switches[key] is not None and not any(switches.values())
        if ruled_out and (flags.precision == value or (flags.precision == "auto" and value == "bf16")):
            take("precision", "fp32", key)
    if (passes := lookup(config, key := "gradient_accumulation_steps")) is not None:
        if not isinstance(passes, int) or passes < 1:
            raise InputError(f"{path}: {key} must be a whole number, 1 or more")
        if "global_batch_size" in sources and "batch_size" not in sources:
            flags.batch_size = max(1, (flags.global_batch_size or 0) // (passes * world_size))
        take("global_batch_size", flags.batch_size * world_size * passes, key)
    if "hybrid_shard" in sources and (size := lookup(config, key := f"{ZERO}.zero_hpz_partition_size")):
        take("hybrid_shard", size != 1, key)
    automatic = tuple(name for name in settings.automatic if name not in sources)
    return replace(settings, flags=flags, given=settings.given.union(sources), automatic=automatic)


def refuse_unsupported(config: dict[str, Any], flags: Flags) -> None:
    path, stage, strategy = path_of(flags), config[ZERO]["stage"], flags.strategy
    offload = lookup(config, f"{ZERO}.offload_optimizer.device") or (
        "cpu" if config[ZERO].get("cpu_offload") else "none"
    )
    devices = (offload, lookup(config, f"{ZERO}.offload_param.device"))
    optimizer = str(lookup(config, "optimizer.type") or "AdamW")
    problems = {
        f"{ZERO}.stage={stage!r} is not 0, 1, 2 or 3": stage not in (0, 1, 2, 3),
        f"{ZERO}.stage={stage} contradicts --strategy={strategy}": "stage" in strategy
        and f"_{stage}" not in strategy,
        f"offload_optimizer.device={offload} contradicts --strategy={strategy}": (
            "stage" in strategy and (offload == "cpu") != strategy.endswith("offload")
        ),
        f"--hybrid_shard needs stage 3, and this is stage {stage}": flags.hybrid_shard is True and stage != 3,
        "offloading to nvme is not supported: use cpu": "nvme" in devices,
        "offload_optimizer.ratio is not supported": lookup(config, f"{ZERO}.offload_optimizer.ratio")
        not in (None, 1),
        f"optimizer.type={optimizer} is not AdamW. For another, give the task an optimizer() method.": (
            optimizer.lower() not in ("adam", "adamw")
            or lookup(config, "optimizer.params.adam_w_mode") is False
        ),
    }
    for problem, present in problems.items():
        if present:
            raise InputError(f"{path}: {problem}")
