"""The lock is held only to draw and to publish. tools/faults/races also runs these tests."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import mmreplay
from mmreplay.storage.io import locked_folder
from tools.faults import workload

PATIENCE = 60


def on_another_thread(call):
    """Fails, and does not hang, if the call has to wait for this thread."""
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(call).result(PATIENCE)
    finally:
        pool.shutdown(wait=False)


def steps(replay, count):
    for _ in range(count):
        workload.step(replay)


def check(batch):
    for row, i in enumerate(batch.ids.tolist()):
        obs, action, _, next_obs, _ = workload.transition(i)
        assert batch.action[row] == action
        assert (batch.obs[row] == obs).all() and (batch.next_obs[row] == next_obs).all()


@pytest.fixture
def replay(path):
    with workload.small_segments(), workload.open_writer(path) as replay:
        steps(replay, 50)
        replay.commit()
        steps(replay, 5)
        yield replay


def evict(replay):
    steps(replay, 100)
    replay.commit()


CHANGES = {
    "add": lambda replay: steps(replay, 2),
    "flush": lambda replay: replay.commit(),
    "evict": evict,
    "write back": lambda replay: (
        replay.update_extras(replay.ids, {"note": [-1] * len(replay)}),
        replay.column("note"),
    ),
    "clear": lambda replay: (replay.clear(), replay.commit()),
    "close": lambda replay: replay.close(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_batch_is_of_the_moment_of_its_draw(replay, change):
    """The reward's transform runs before the frames and the extras are read."""
    expected = replay.sample(200, rng=0)

    def transform(rewards):
        on_another_thread(lambda: CHANGES[change](replay))
        return rewards

    batch = replay.sample(200, rng=0, reward_transform=transform)
    check(batch)
    assert (batch.ids == expected.ids).all()
    assert (batch.extras["note"] == expected.extras["note"]).all()


def test_a_reader_s_batch_outlasts_a_restore_and_a_refresh(replay, path, tmp_path):
    replay.snapshot(tmp_path / "saved")
    evict(replay)
    replay.close()
    reader = mmreplay.open(path, "r")
    held = reader.ids

    def transform(rewards):
        workload.open_writer(path, restore=tmp_path / "saved").close()
        assert on_another_thread(reader.refresh)
        return rewards

    batch = reader.get(held, reward_transform=transform)
    check(batch)
    assert reader.added == 55 and batch.ids.tolist() == list(held)


def test_a_folder_mix_holds_no_lock_during_a_callback(replay, path):
    mix = mmreplay.mix(path.parent)
    check(mix.sample(9, reward_transform=lambda rewards: rewards + on_another_thread(mix.refresh)))


@pytest.mark.parametrize("call", ["commit", "snapshot", "add"])
def test_other_threads_go_on_during_every_sync(path, tmp_path, monkeypatch, call):
    with workload.small_segments(), workload.open_writer(path, commit_every=1e6) as replay:
        steps(replay, 50)
        main, syncs = threading.get_ident(), []

        def fsync(_):
            if threading.get_ident() == main:
                syncs.append(on_another_thread(lambda: steps(replay, 2)))

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            patch.setattr(locked_folder, "SLOW_SYNC", 1e6)
            if call == "add":
                replay._table._writer.appender.deadline = 0
                replay._table._writer.appender.used_at = -1e9
                replay.update_priorities([], [])
            else:
                getattr(replay, call)(*[tmp_path / "saved"] * (call == "snapshot"))
        assert len(syncs) > 10 and workload.check_store(path) == 50
        assert call != "snapshot" or workload.check_store(tmp_path / "saved") == 50
    assert workload.check_store(path) > 50 + len(syncs)
    workload.check_resumes(path)


@pytest.mark.parametrize("in_a_mix", [False, True])
def test_a_failed_draw_does_not_take_back_the_draws_of_another_thread(replay, in_a_mix):
    drawn = []

    def transform(_):
        drawn.append(on_another_thread(lambda: replay.sample(30).ids))
        raise ZeroDivisionError

    source = mmreplay.mix([replay]) if in_a_mix else replay
    with pytest.raises(ZeroDivisionError):
        source.sample(30, reward_transform=transform)
    source.sample(30)
    assert not (replay.sample(30).ids == drawn[0]).all()


def test_a_handler_in_a_sync_does_not_deadlock_with_a_close(replay, path, monkeypatch):
    closer = threading.Thread(target=replay.close)

    def fsync(_):
        if closer.ident is None:
            assert len(replay) == 40
            closer.start()
            with pytest.raises(mmreplay.Error, match="signal handler"):
                while len(replay):
                    time.sleep(0.001)

    monkeypatch.setattr(os, "fsync", fsync)
    replay.commit()
    closer.join(PATIENCE)
    assert replay.closed and workload.check_store(path) == 55


@pytest.mark.parametrize("codec", ["auto", "zstd"])
def test_everything_at_once(path, tmp_path, maps, codec):
    done = threading.Event()

    def repeat(call):
        count = 0
        while not done.is_set() or not count:
            with suppress(mmreplay.EmptyError):
                call(count)
                count += 1
        return count

    def snapshot(count):
        replay.snapshot(tmp_path / str(count))
        with mmreplay.open(tmp_path / str(count), "r") as saved:
            check(saved.get(saved.ids))

    def sample(_):
        batch = replay.sample(300)
        check(mmreplay.batch.mapped(batch, lambda array: array[::50]))
        assert np.isin(batch.extras["note"] - batch.ids * (batch.extras["note"] > 0), (0, 2)).all()

    calls = [
        sample,
        sample,
        lambda _: [check(batch) for batch in replay.epochs(16)],
        lambda _: (replay.episodes(), replay.sample_sequences(50, 3, pad=True, n_step=2)),
        lambda _: replay.commit(),
        lambda _: (mmreplay.mix([replay]).column("action"), mmreplay.mix([replay]).priorities()),
        snapshot,
    ]
    options = {"commit_every": 0.01, "codec": codec}
    with workload.small_segments(), workload.open_writer(path, **options) as replay:
        steps(replay, 1)
        with ThreadPoolExecutor(len(calls)) as pool:
            others = [pool.submit(repeat, call) for call in calls]
            try:
                for i in range(1, 300):
                    workload.add(replay, i)
                    replay.update_extras([max(i - 2, -1)], {"note": [i]})
            finally:
                done.set()
        assert all(other.result() for other in others)
    with mmreplay.open(path, "r") as reader:
        assert reader.added == 300
        check(reader.get(reader.ids))
