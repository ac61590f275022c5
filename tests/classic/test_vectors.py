"""`fifo` and `rollout` against their models."""

import numpy as np
import pytest

from mmreplay.classic import fifo, rollout
from tests.support import assert_same, disk_use
from tools.bench import classic_models as models


def in_order(parts):
    order = np.argsort(parts[0][:, 0])
    return tuple(part[order] for part in parts)


EXPERIENCES = {
    "discrete": (1, lambda i: (i % 3, i / 7, i % 4 == 0)),
    "kept shapes": (1, lambda i: ([i / 7], np.array([[i / 9]]), [float(i % 2)])),
    "repeated": (3, lambda i: (np.arange(3)[None] / 7 + i, i / 7, i % 4 == 0)),
    "one for each": (3, lambda i: ([i, 0, 1], np.arange(3) / 7 + i, [True, False, i % 2 == 0])),
    "ints, then floats": (1, lambda i: (i / 7 if i else 0, i / 9 if i else 0, 0)),
}


@pytest.mark.parametrize("kind", EXPERIENCES)
def test_fifo_agrees_with_its_model(path, kind):
    act_dim, make = EXPERIENCES[kind]
    model, memory = models.Fifo(6, act_dim, 4), fifo.Memory(6, act_dim, 4, path=path, seed=0)
    for i in range(25):
        action, reward, done = make(i)
        experience = [np.full((2, 2), i + 0.1), action, reward, [i + 1.1] * 4, done]
        memory.add(experience)
        model.add(experience)
        if i % 4 == 0:
            memory.close()
            memory = fifo.Memory(memory_size=6, act_dim=act_dim, obs_dim=4, path=path)
        held = len(model.rows)
        assert memory.container_size == memory._container_size() == held
        assert_same(in_order(memory.select_sample(held)), in_order(model.select_sample(held)))
        with pytest.raises(ValueError, match="cannot select"):
            memory.select_sample(batch_size=held + 1)
        if i == 15:
            memory.clear_memory()
            model.rows.clear()
    memory.close()


def test_fifo_keeps_images_as_bytes_and_refuses_bad_experience():
    image = np.ones((20, 20), np.uint8)
    with fifo.Memory(9, 2, 400) as memory:
        memory.add([image, [0, 1], 0, image, False])
        for bad in ([image], [image[0], [0, 1], 0, image, 0], [image, 0, 0, image, 0]):
            with pytest.raises(ValueError, match="expected"):
                memory.add(bad)
        with pytest.raises(ValueError, match="2\\*\\*53"):
            memory.add([image, [0, 2**53 + 1], 0, image, False])
        assert (memory.container_size, memory.replay.column("obs").dtype) == (1, np.uint8)


NAMES = ["state", "next_state", "action", "v", "v_next", "max_v_next", "logprob", "reward", "done"]


def entry(i):
    return [
        np.full(3, i + 0.1),
        [i + 1.1] * 3,
        i,
        np.array([i / 7]),
        1,
        np.float32(2),
        -0.3,
        i / 9,
        i == 2,
    ]


def test_rollout_agrees_with_its_model(path):
    model, buffer = models.Rollout(5, 3, 1), rollout.ReplayBuffer(5, 3, 1, path=path, seed=0)
    assert_same(buffer.sample(4), model.sample(4))
    for i in range(22):
        if buffer.is_full:
            buffer.empty()
            model.empty()
        buffer.add_entry(**dict(zip(NAMES, entry(i), strict=True))) if i % 2 else buffer.add_entry(
            *entry(i)
        )
        model.add_entry(*entry(i))
        if i % 3 == 0:
            buffer.close()
            buffer = rollout.ReplayBuffer(max_len=5, obs_dim=3, action_dim=1, path=path)
        assert (buffer.cur_ind, buffer.max_len) == (model.count, 5)
        assert_same(buffer.sample(model.count), model.sample(99))
        some = buffer.sample(num_samples=model.count - 1)
        rows = some[2][:, 0].astype(int) % 5
        assert len(set(rows)) == model.count - 1
        assert_same(some, tuple(column[rows] for column in model.columns))
    buffer.close()


def test_a_full_rollout_drops_entries_with_one_warning():
    with rollout.ReplayBuffer(2, 3, 1) as buffer, pytest.warns(UserWarning, match="full") as caught:
        for i in range(6):
            buffer.add_entry(*entry(i))
        assert (buffer.sample(9)[2].tolist(), len(caught)) == ([[0], [1]], 1)


def test_emptying_on_every_iteration_touches_no_file(path):
    with rollout.ReplayBuffer(4, 3, 1, path=path) as buffer:
        for i in range(500):
            buffer.add_entry(*entry(i))
            buffer.empty()
        assert disk_use(path) < 5000
