"""When a loop saves and stops. This needs no socket and no process."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from multinode.cluster.step_end import Vote, decide

VOTES = st.sampled_from([None, "stop", "requeue"]).flatmap(
    lambda reason: st.builds(
        Vote, st.just(reason), st.booleans() if reason else st.just(False), st.booleans()
    )
)


def test_a_loop_saves_on_its_interval_and_at_its_end():
    ends = {step: decide(step, 10, Vote(), every=4) for step in range(1, 11)}
    assert [step for step in ends if ends[step].save] == [4, 8, 10]
    assert [step for step in ends if ends[step].is_last] == [10]
    assert not any(end.interrupted or end.out_of_time for end in ends.values())


def test_a_loop_that_counts_three_steps_at_a_time_misses_no_interval():
    saved = [step for step in range(3, 25, 3) if decide(step, math.inf, Vote(), 10, before=step - 3).save]
    assert saved == [12, 21]


def test_with_no_interval_only_the_clock_asks_for_a_save():
    assert [decide(5, 10, Vote(save_due=due)).save for due in (False, True)] == [False, True]


@pytest.mark.parametrize(
    "step, vote, cut_short, out_of_time",
    [
        (9, Vote("requeue"), True, True),
        (10, Vote("requeue"), False, False),  # the last validation goes on after USR1
        (10, Vote("requeue", late=True), False, True),
        (10, Vote("stop"), False, True),
    ],
)
def test_what_a_signal_leaves_time_for(step, vote, cut_short, out_of_time):
    end = decide(step, 10, vote)
    assert (end.cut_short, end.out_of_time) == (cut_short, out_of_time)


@given(st.integers(1, 30), st.integers(1, 30) | st.just(math.inf), VOTES, st.integers(0, 10))
def test_no_loop_ends_without_a_save_nor_goes_on_after_a_signal(step, last, vote, every):
    end = decide(step, last, vote, every)
    assert end.save or not (end.is_last or end.out_of_time)
    assert end.is_last or (vote.reason is None and step < last)
