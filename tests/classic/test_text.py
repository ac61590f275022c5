"""`text` against its model, and its files."""

import os
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import mmreplay
from mmreplay.classic import text
from tests.support import assert_same
from tools.bench import classic_models as models

SHAPES = {"act": (20, 8), "arg": (3, 10)}
NAMES = "actions", "rewards", "states", "terminals"


def settings(**changes):
    sizes = {"replay_size": 9, "word_dim": 6, "dis_dim": 2, "num_words": 20, "context_len": 3}
    draws = {"priority": False, "positive_rate": 0.3, "batch_size": 200}
    return SimpleNamespace(
        **sizes | draws | {"load_replay": False, "save_replay_name": ""} | changes
    )


def row(i, mode="act"):
    return i, (i % 3 - 1) / 3, np.full(SHAPES[mode], i / 7), i % 6 in (3, 4)


def filled(count, args=None, **options):
    args = args or settings()
    memory, model = text.ReplayMemory(args, "act", **options), models.Text(args, "act")
    for i in range(count):
        memory.add(*row(i))
        model.add(*row(i))
    return memory, model


def assert_draws_like(memory, model):
    expected = {t[1]: t for i in range(len(model.rows)) if (t := model.transition(i))}
    assert memory.count == len(model.rows)
    if not expected:
        with pytest.raises(mmreplay.EmptyError):
            memory.getMinibatch()
        return
    batch = memory.getMinibatch()
    assert set(batch[1]) == set(expected)
    for k in range(20):
        assert_same(tuple(part[k] for part in batch), expected[batch[1][k]])


@pytest.mark.parametrize("mode", SHAPES)
def test_agrees_with_its_model(path, mode):
    model, since_reset = models.Text(settings(), mode), 0
    memory = text.ReplayMemory(settings(), mode, path=path, seed=0)
    for i in range(40):
        action, reward, state, terminal = row(i, mode)
        memory.add(action, reward=reward, state=state, terminal=terminal)
        model.add(*row(i, mode))
        since_reset += 1
        if i == 24:
            memory.reset()
            model.rows.clear()
            since_reset = 0
        if i % 4 == 0:
            memory.close()
            memory = text.ReplayMemory(args=settings(), agent_mode=mode, path=path)
        assert (memory.size, memory.current) == (9, since_reset % 9)
        assert_draws_like(memory, model)
    stored = memory.replay.sample(99)
    assert_same(stored.obs[:, 0, 0], np.float16((stored.action - 1.0) / 7))
    memory.close()


@pytest.mark.parametrize(
    ("positives", "expected"), [([], 0), ([777], 3), (range(1, 2999), 3), (range(3000), 10)]
)
def test_the_share_of_positive_rewards_however_rare(positives, expected):
    with text.ReplayMemory(
        settings(replay_size=3000, priority=True, batch_size=10), "arg"
    ) as memory:
        for i in range(3000):
            memory.add(0, int(i in positives), np.zeros((3, 10)), False)
        assert [(memory.getMinibatch()[2] > 0).sum() for _ in range(5)] == [expected] * 5


def arrays_of(rows):
    return dict(zip(NAMES, map(np.array, zip(*rows, strict=True)), strict=True))


def test_save_writes_the_oldest_rows_to_exactly_one_file(tmp_path):
    memory, model = filled(14)
    for size in (5, 99):
        memory.save(tmp_path / "saved.pkl", size)
        with np.load(tmp_path / "saved.pkl", allow_pickle=False) as saved:
            assert_same(dict(saved), arrays_of(list(model.rows)[:size]))
    assert os.listdir(tmp_path) == ["saved.pkl"]


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    memory, _ = filled(5)
    (tmp_path / "saved").write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        memory.save(tmp_path / "saved", 5)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("protocol", [None, 0, 2, 4, 5])
def test_load_replaces_the_contents_and_adding_goes_on(tmp_path, protocol):
    source, model = filled(14)
    if protocol is None:
        source.save(fname=tmp_path / "saved", size=9)
    else:
        arrays = arrays_of(model.rows)
        arrays["states"] = np.asfortranarray(arrays["states"].astype(">f2"))
        (tmp_path / "saved").write_bytes(pickle.dumps(arrays | {"n": np.int64(9)}, protocol))
    memory, _ = filled(3)
    memory.getMinibatch()
    memory.load(tmp_path / "saved")
    assert memory.current == 0
    assert_draws_like(memory, model)
    for buffer in (memory, model):
        buffer.add(*row(14))
    assert_draws_like(memory, model)


def test_an_empty_save_loads_as_empty(tmp_path):
    memory, _ = filled(3)
    memory.save(tmp_path / "saved", 0)
    memory.load(tmp_path / "saved")
    assert (memory.count, memory.current) == (0, 0)


def test_load_replay_fills_a_new_store_but_not_a_resumed_one(tmp_path, path):
    filled(5)[0].save(tmp_path / "saved", 5)
    args = settings(load_replay=True, save_replay_name=str(tmp_path / "saved"))
    with text.ReplayMemory(args, "act", path=path) as memory:
        memory.add(*row(5))
    with (
        pytest.warns(UserWarning, match="resumed"),
        text.ReplayMemory(args, "act", path=path) as memory,
    ):
        assert memory.count == 6


class Command:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_missing_or_bad_file_changes_nothing_and_runs_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    memory, model = filled(6)
    with pytest.warns(UserWarning, match="does not exist"):
        memory.load("nowhere")
    memory.save("saved", 6)
    good = arrays_of(model.rows)
    for data, message in [
        (pickle.dumps(good | {"states": Command()}), "mkdir"),
        (pickle.dumps(good | {"actions": np.array([None] * 6)}), "lacks the array"),
        (pickle.dumps(good | {"rewards": good["rewards"][:5]}), r"rewards: expected shape \(6,\)"),
        (pickle.dumps({"states": good["states"]}), "lacks"),
        (pickle.dumps([1]), "not a dict"),
        (pickle.dumps(good)[:-40], "not a pickle"),
        ((tmp_path / "saved").read_bytes()[:-40], "npz"),
        (b"", "not a pickle"),
    ]:
        (tmp_path / "bad").write_bytes(data)
        with pytest.raises(mmreplay.Error, match=message):
            memory.load("bad")
    assert not os.path.exists("ran")
    assert_draws_like(memory, model)
