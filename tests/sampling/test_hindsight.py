"""Relabelled goals come from the right steps, and rewards follow them."""

import numpy as np
import pytest
from scipy.stats import chisquare

from mmreplay import Hindsight, Prioritized
from tests.support import add_episode


def reached(achieved, desired):
    return (achieved == desired).all(axis=-1) - 1.0


@pytest.fixture
def replay(new, tiny_segments):
    """Two interleaved episodes of five steps; stream s achieves 10 * s + t at step t."""
    replay = new(capacity=8, sampler=Prioritized())
    for t in range(5):
        obs, after = (
            {"achieved_goal": np.array([[k], [10 + k]]), "desired_goal": np.full((2, 1), 99)}
            for k in (t, t + 1)
        )
        replay.add_batch(obs, [0, 0], [-5, -5], after, False, [t == 4] * 2)
    return replay


@pytest.mark.parametrize(
    ("strategy", "goals"),
    [("future", [13, 14, 15]), ("final", [15]), ("episode", [12, 13, 14, 15])],
)
def test_goals_are_drawn_evenly_from_the_held_steps_of_the_same_run(replay, strategy, goals):
    batch = replay.sample(8000, hindsight=Hindsight(reached, strategy, share=1))
    desired = batch.obs["desired_goal"]
    found, counts = np.unique(desired[batch.obs["achieved_goal"] == 12], return_counts=True)
    assert found.tolist() == goals and (len(goals) == 1 or chisquare(counts).pvalue > 0.001)
    assert (batch.next_obs["desired_goal"] == desired).all()
    assert (batch.reward == reached(batch.next_obs["achieved_goal"], desired)).all()


def test_only_a_share_is_relabelled_and_the_store_is_untouched(replay):
    batch = replay.sample(4000, hindsight=Hindsight(reached, share=0.25))
    assert batch.relabelled.mean() == pytest.approx(0.25, abs=0.03)
    assert (batch.relabelled == (batch.obs["desired_goal"][:, 0] != 99)).all()
    assert (batch.relabelled == (batch.reward != -5)).all()
    assert (replay.column("obs.desired_goal") == 99).all()


def test_every_step_of_an_n_step_window_and_of_a_history_gets_the_goal(replay):
    how = Hindsight(reached, "final", share=1)
    batch = replay.sample(50, hindsight=how, n_step=3, gamma=0.5, history=2)
    steps = batch.obs["achieved_goal"][:, -1, 0] % 10
    assert batch.reward.tolist() == [{2: -1.5, 3: -1, 4: 0}[t] for t in steps]
    assert (batch.next_obs["desired_goal"] == (10 * batch.streams + 5)[:, None, None]).all()


def test_a_sequence_has_one_goal_and_its_padding_none(replay):
    batch = replay.sample_sequences(20, 3, pad=True, hindsight=Hindsight(reached, "final", share=1))
    assert (batch.obs["desired_goal"][..., 0] == (10 * batch.streams + 5) * batch.mask).all()
    assert (batch.reward == -1.0 * (batch.mask & ~batch.truncated)).all()


def test_an_unknown_outcome_is_neither_a_goal_nor_relabelled(new):
    replay = new()
    obs = [{"achieved_goal": [k], "desired_goal": [99]} for k in (1, 2)]
    add_episode(replay, [*obs, None], "T")
    batch = replay.sample(50, hindsight=Hindsight(reached, "final", share=1))
    assert (batch.obs["desired_goal"][:, 0] == np.where(batch.ids == 0, 2, 99)).all()


def test_mistakes_are_named(replay):
    with pytest.raises(ValueError, match="'goal'"):
        replay.sample(1, hindsight=Hindsight(reached, desired_key="goal"))
    with pytest.raises(ValueError, match="hindsight reward"):
        replay.sample(3, hindsight=Hindsight(lambda *_: 0, share=1))
    with pytest.raises(ValueError, match="strategy"):
        Hindsight(reached, "past")
