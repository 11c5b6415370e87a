"""Planning and finding a job's origin, as tables. No process is started."""

import copy

import pytest

from multinode import InputError, Task
from multinode.cluster.start.devices import DeviceInfo
from multinode.recipe.flags import Flags, checks
from multinode.recipe.flags.settings import Settings
from multinode.recipe.origin import Found, find_origin
from multinode.recipe.planning.costs import Option
from multinode.recipe.planning.plan import Facts, for_branch, make_plan, memory_advice

pytestmark = pytest.mark.quick

CPU = DeviceInfo("a", "cpu", 10**10)
V100 = DeviceInfo("a", "V100", 10**10, "1", 1, bf16=False)
A100 = DeviceInfo("a", "A100", 10**10, "1", 1, bf16=True)
WHOLE, SHARDED = {"strategy": "ddp"}, {"strategy": "fsdp"}


def plan(hosts="ab", device=A100, trained=1000, samples=640, options=(), stored=None, **flags):
    settings = Settings(Flags(**flags), Task(), frozenset(flags), stored or {})
    asked = copy.deepcopy(settings)
    facts = Facts(list(hosts), [device] * len(hosts), trained, 0, (samples, 10))

    def options_of(flags, shardings):
        return [option for option in options if option.flags in shardings]

    made = make_plan(checks.fit_to_ranks(settings, len(hosts)), facts, options_of)
    assert settings == asked
    return made


@pytest.mark.parametrize(
    "given, decided",
    [
        (
            {},
            {
                "precision": "bf16",
                "strategy": "ddp",
                "global_batch_size": 64,
                "max_steps": 1000,
                "warmup_steps": 50,
            },
        ),
        ({"device": V100}, {"precision": "fp16"}),
        ({"device": CPU}, {"precision": "fp32"}),
        ({"device": CPU, "dry_run": True, "gpu": "H100"}, {"precision": "bf16"}),
        ({"epochs": 2.5, "schedule": "wsd"}, {"max_steps": 25, "warmup_steps": 1, "decay_steps": 5}),
        ({"warmup_steps": 0, "dev": True}, {"warmup_steps": 0, "eval_samples": 128}),
        ({"trained": 10**9}, SHARDED),
        ({"trained": 10**9, "hosts": "a"}, WHOLE),
        ({"trained": 10**8, "options": [Option(0, 8e9, WHOLE), Option(1, 1e9, SHARDED)]}, WHOLE),
        ({"trained": 10**8, "options": [Option(0, 9.5e9, WHOLE), Option(1, 1e9, SHARDED)]}, SHARDED),
        ({"trained": 10**8, "options": [Option(0, 3e10, WHOLE), Option(1, 2e10, SHARDED)]}, SHARDED),
    ],
)
def test_what_was_left_open_is_decided(given, decided):
    flags = plan(**given).flags
    assert {name: getattr(flags, name) for name in decided} == decided


HYBRID, STEP = SHARDED | {"hybrid_shard": True}, SHARDED | {"reshard_every": "step"}
ZERO_3 = {"strategy": "deepspeed_stage_3"}


def peaking(*peaks):
    """A large model under FSDP, with these peaks in GB."""
    shardings = [HYBRID | STEP, HYBRID, STEP, ZERO_3 | {"hybrid_shard": True}]
    options = [Option(0, 1e9 * peak, sharding) for peak, sharding in zip(peaks, shardings, strict=False)]
    return SHARDED | {"trained": 10**8, "options": options}


@pytest.mark.parametrize(
    "given, hybrid, reshard, note",
    [
        (SHARDED, True, "step", "takes --hybrid_shard --reshard_every=step"),
        (SHARDED | {"hosts": "aa"}, False, "step", "takes --reshard_every=step"),
        (SHARDED | {"hosts": "aab"}, False, "step", "takes --reshard_every=step"),
        (SHARDED | {"hosts": "a"}, False, "block", ""),
        (peaking(6, 5, 4), True, "step", "a peak of 6.0 GB of a device's 10.0 GB"),
        (peaking(7, 5, 4), True, "block", "takes --hybrid_shard:"),
        (peaking(8, 7, 4), False, "step", "takes --reshard_every=step"),
        (peaking(9, 8, 7), False, "block", "--reshard_every=step would be faster"),
        (peaking(), False, "block", "its peak memory is not known"),
        (SHARDED | {"hybrid_shard": False}, False, "block", ""),
        (SHARDED | {"reshard_every": "block"}, False, "block", ""),
        (HYBRID, True, "block", ""),
        (STEP, False, "step", ""),
        (SHARDED | {"tensor_parallel": 2, "global_batch_size": 64}, False, "block", "a split model"),
        (ZERO_3, True, "block", "takes --hybrid_shard"),
        (ZERO_3 | {"hosts": "abab"}, False, "block", ""),
        (peaking(1, 1, 1, 7) | ZERO_3, False, "block", "--hybrid_shard would be faster"),
        ({"strategy": "deepspeed_stage_3_offload"}, False, "block", ""),
        ({"strategy": "deepspeed_stage_2"}, False, "block", ""),
        (peaking(8, 7, 4) | {"strategy": "auto"}, True, "step", "auto is fsdp --hybrid_shard --reshard"),
        (peaking(8, 7, 4) | {"strategy": "auto", "hybrid_shard": False}, False, "step", "auto is fsdp"),
    ],
)
def test_sharding_takes_its_fastest_setting_that_fits(given, hybrid, reshard, note):
    made = plan(**{"hosts": "aabb"} | given)
    assert (made.flags.hybrid_shard, made.flags.reshard_every) == (hybrid, reshard)
    assert note in "".join(made.settings.notes) and bool(note) == bool(made.settings.notes)
    advice = memory_advice(made.flags) or ""
    assert ("--hybrid_shard=False" in advice, "--reshard_every=block" in advice) == (
        hybrid,
        reshard == "step",
    )


def test_a_deepspeed_file_that_sets_hpz_is_left_alone(tmp_path):
    (file := tmp_path / "zero.json").write_text(
        '{"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 1}}'
    )
    assert plan("aabb", deepspeed_config=file).flags.hybrid_shard is False


@pytest.mark.parametrize(
    "given, message",
    [
        ({"device": V100, "precision": "bf16"}, "this is a V100"),
        ({"epochs": 1, "samples": None}, "--max_steps"),
        ({"hosts": "aab", "hybrid_shard": True}, "as many ranks on each node"),
        ({"global_batch_size": 63}, "does not divide"),
    ],
)
def test_what_cannot_work_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        plan(**given)


STORED = {"max_steps": 100, "warmup_steps": 5}


@pytest.mark.parametrize(
    "flags, found, expected",
    [
        ({}, Found(), (100, False, True)),
        ({"stop_after": 7}, Found(), (7, False, True)),
        ({"dev": True}, Found(), (5, False, True)),
        ({"dry_run": True}, Found(), (100, False, False)),
        ({"eval_only": True}, Found(), (0, True, True)),
        ({"keep_best": "val_accuracy"}, Found(), (100, True, True)),
        ({"eval_every": 10}, Found(20), (100, True, True)),
        ({"eval_every": 10}, Found(20, validated=True), (100, False, True)),
        ({"eval_every": 10}, Found(21), (100, False, True)),
        ({}, Found(100), (100, True, True)),
        ({}, Found(100, validated=True), (100, False, False)),
        ({"stop_after": 7}, Found(9), (9, False, False)),
    ],
)
def test_where_a_job_ends_and_whether_it_validates_first(flags, found, expected):
    origin = find_origin(plan(max_steps=100, stored=STORED, **flags), found)
    assert (origin.last_step, origin.validate_first, origin.has_work) == expected


def test_a_branch_of_another_length_decays_over_what_it_adds(tmp_path):
    lengths = [
        plan(branch_from=tmp_path, schedule="wsd", max_steps=steps, stored=STORED) for steps in (100, 70)
    ]
    assert [for_branch(one, done=40).flags.decay_steps for one in lengths] == [20, 30]
