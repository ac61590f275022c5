"""The three classes for screens, against their models, through wrap-around and reopening."""

import numpy as np
import pytest
from scipy.stats import chisquare

import mmreplay
from mmreplay.classic import masked, windowed
from tests.support import assert_same, moving_frames
from tools.bench import classic_models as models


@pytest.mark.parametrize("shape", [(3,), (17, 19), (10, 10, 3)])
@pytest.mark.parametrize(("capacity", "history"), [(1, 1), (3, 4), (7, 3), (20, 4)])
def test_masked_agrees_with_its_model_after_every_append(path, shape, capacity, history):
    arguments = {"input_shape": shape, "input_dtype": "uint8", "capacity": capacity}
    model, rng = models.Masked(shape, "uint8", capacity, history), np.random.default_rng(0)
    memory = masked.ReplayMemory(shape, np.uint8, capacity, history, path=path, seed=0)
    screens = moving_frames(120, shape)
    for k in range(60):
        anything = [None, 0, "text", screens[60 + k], np.zeros(5)][k % 5]
        step = {"S1": screens[k], "A": k, "R": k / 3, "S2": anything, "T": rng.random() < 0.25}
        memory.append(**step) if k % 2 else memory.append(*step.values())
        model.append(**step)
        if k % 7 == 0:
            memory.close()
            memory = masked.ReplayMemory(**arguments, frame_history=history, path=path)
        held = range(max(0, k + 1 - capacity), k + 1)
        assert (memory.size(), memory.t) == (len(held), (k + 1) % capacity)
        assert memory.filled == (k + 1 >= capacity)
        readable = [i for i in held if model.is_readable(i)]
        for i in held:
            if i in readable:
                assert_same(memory.get_sample(i % capacity), model.get_sample(i % capacity))
            else:
                with pytest.raises(IndexError, match="cannot be read"):
                    memory.get_sample(index=i % capacity)
        if not readable:
            with pytest.raises(mmreplay.EmptyError):
                memory.sample(1)
            continue
        batch = memory.sample(n=400)
        assert sorted(set(batch[1].tolist())) == readable
        assert_same(tuple(part[5] for part in batch), model.get_sample(int(batch[1][5]) % capacity))
    memory.close()


def test_masked_copies_the_waiting_screen_and_refuses_bad_steps_whole():
    with masked.ReplayMemory((2,), "uint8", 5, 2) as memory:
        screen = np.ones(2, np.uint8)
        memory.append(screen, 0, 0, None, False)
        screen[:] = 2
        for bad in ([screen[:1], 0, 0], [screen, 300, 0], [screen, 0, "x"]):
            with pytest.raises(ValueError, match=r"^(S1|A|R):"):
                memory.append(*bad, None, False)
        memory.append(screen, 0, 0, None, False)
        assert (memory.size(), memory.get_sample(0)[3].tolist()) == (2, [[1, 2], [1, 2]])
        for slot in (2, 5, -1):
            with pytest.raises(IndexError, match="holds no step"):
                memory.get_sample(slot)


def vector_steps(count):
    """Three environments; at every ninth step, one shows a stack that follows from nothing."""
    frames = moving_frames(3 * (count + 4), (20, 22)).reshape(3, -1, 20, 22)
    stacks = [np.moveaxis(frames[:, t : t + 4], 1, -1).copy() for t in range(count + 1)]
    for t in range(count):
        before = stacks[t].copy()
        before[0, ..., :3] *= t % 9 != 0
        actions = [3 * t, 3 * t + 1, 3 * t + 2]
        yield list(before), actions, [0.1 * t] * 3, stacks[t + 1], (t % 9 == 8, False, False)


def test_windowed_agrees_with_its_model(path):
    model = models.Windowed(20, 4, (20, 22))
    memory = windowed.ReplayMemory(20, 4, (20, 22), path=path, seed=0)
    assert [len(part) for part in memory.sample(5)] == [0] * 5
    for t, step in enumerate(vector_steps(30)):
        names = "old_state", "action", "reward", "new_state", "is_terminal"
        memory.append(**dict(zip(names, step, strict=True))) if t % 2 else memory.append(*step)
        model.append(*step)
        if t % 8 == 0:
            memory.close()
            memory = windowed.ReplayMemory(
                max_size=20, window_size=4, input_shape=[20, 22], path=path
            )
        assert_same(tuple(memory.sample(1, [2, 0, -1])), tuple(model.sample(1, [2, 0, -1])))
        batch = memory.sample(batch_size=10)
        assert type(batch) is list and len(set(batch[1].tolist())) == min(10, 3 * t + 3)
        assert_same(tuple(batch), tuple(model.sample(0, batch[1] - model.rows[0][1])))
    with pytest.raises(IndexError, match="outside the 20 rows"):
        memory.sample(1, indexes=[20])
    memory.close()


def test_windowed_stores_each_frame_once_and_refuses_what_does_not_line_up():
    with windowed.ReplayMemory(1000, 4, (20, 22)) as memory:
        for before, *rest in vector_steps(100):
            memory.append(before, *rest)
        assert memory.replay.stats()["stack"]["obs"]["frames"] <= 300 + 3 * 4 + 12 * 7  # 12 breaks
        with pytest.raises(ValueError, match="one length"):
            memory.append(before[:2], *rest)
        with pytest.raises(ValueError, match=r"old_state.*\(4, 20, 22\)"):
            memory.append(np.moveaxis(before, -1, 1), *rest)
        memory.append(np.array(before)[:, None], *rest)
        assert len(memory) == 303


def test_prioritized_agrees_with_its_model(path):
    model, rng = models.Prioritized(20, 4, (20, 22)), np.random.default_rng(0)
    memory = windowed.PriorityExperienceReplay(20, 4, (20, 22), path=path, seed=0)
    handles = []
    for t, step in enumerate(vector_steps(30)):
        memory.append(*step)
        model.append(*step)
        errors = rng.normal(size=len(handles)) * 5  # some of these rows have left by now
        memory.update(idx_list=handles, error_list=errors)
        model.update(handles, errors)
        if t % 8 == 0:
            memory.close()
            memory = windowed.PriorityExperienceReplay(20, 4, (20, 22), path=path)
        rows, handles, masses, total, count = memory.sample(6)
        places = handles - model.rows[0][1]
        expected = model.sample(0, places)
        assert_same(tuple(rows), tuple(expected[0]))
        assert [*masses, total, count] == pytest.approx([*expected[2], *expected[3:]])
        ends = np.cumsum(model.masses()) / total * 6
        assert (ends[places] >= np.arange(6)).all()
        assert (ends[places] - masses / total * 6 <= np.arange(1, 7)).all()
    drawn = np.concatenate([memory.sample(7)[1] for _ in range(500)]) - model.rows[0][1]
    assert (
        chisquare(np.bincount(drawn), model.masses() / model.masses().sum() * 3500).pvalue > 0.001
    )
    memory.close()


def test_e_and_a_can_be_changed_and_are_resumed(path):
    with windowed.PriorityExperienceReplay(20, 4, (20, 22), path=path) as memory:
        assert (memory.e, memory.a) == (0.01, 0.6)
        memory.append(*next(vector_steps(1)))
        memory.e, memory.a = 0.5, 2
    with windowed.PriorityExperienceReplay(20, 4, (20, 22), path=path) as memory:
        memory.update([1], [-1.5])
        assert memory.sample(9, indexes=[0, 1])[2].tolist() == [1, 4]
