"""Small observations are stored once, as soon as a store is large enough for that to matter."""

import numpy as np
import pytest

import mmreplay
from mmreplay.storage import policy
from mmreplay.table import repair
from tests import format_reader
from tests.support import assert_same, disk_use


def seen(streams, steps):
    return (streams * 1000 + steps)[:, None].astype(np.float32) + np.arange(48, dtype=np.float32)


def test_many_environments_take_little_more_than_their_data(new, path):
    replay, streams = new(capacity=1_000_000, commit_every=None), np.arange(4096)
    action, reward = np.zeros((4096, 12), np.float32), np.zeros(4096, np.float32)
    for step in range(300):
        obs = seen(streams, step)
        replay.add_batch(obs, action, reward, obs + 1, (streams + step) % 500 == 0)
        if step in (0, 244, 299):
            replay.commit()
            assert replay.stats()["format_version"] == (2 if step else 1)
            assert not step or disk_use(path) < 290 * len(replay)
    batch = new("r").sample(20_000)
    obs = seen(batch.streams, batch.ids // 4096)
    assert_same((batch.obs, batch.next_obs), (obs, obs + 1))


@pytest.fixture
def rows(new, monkeypatch):
    monkeypatch.setattr(policy, "should_share_obs", lambda _, held: held >= 10)
    monkeypatch.setattr(policy, "segment_goal", lambda *_: (90, 1))
    rng, rows = np.random.default_rng(0), []
    now = [{"a": rng.random(20), "b": np.int16(k)} for k in range(3)]
    with new() as replay:
        for stream in rng.integers(3, size=300).tolist():
            after = {"a": rng.random(20), "b": np.int16(rng.integers(99))}
            rows.append((now[stream], after))
            replay.add(now[stream], 0, 0.0, after, rng.random() < 0.1, stream=stream)
            now[stream] = after | ({"b": np.int16(-1)} if rng.random() < 0.1 else {})
    return rows


def test_the_manual_is_enough_to_read_them(rows, path):
    header = format_reader.read_header(path)
    assert header["requires"] == ["shared-obs"]
    assert [s.get("shares_obs", False) for s in header["segments"]] == [False, True, True, True]
    found = [r for s in header["segments"] for _, r in format_reader.read_segment(path, header, s)]
    assert_same(tuple((row["obs"], row["next_obs"]) for row in found), tuple(rows))


@pytest.mark.parametrize("suffix", ["own-obs", "obs0", "link"])
@pytest.mark.parametrize("harm", [lambda data: b"", lambda data: b"\xff\xfe" + data[2:]])
def test_damage_is_never_served_and_a_repair_saves_the_rest(rows, path, tmp_path, suffix, harm):
    file = sorted(path.glob(f"*90-*.{suffix}"))[0]
    file.write_bytes(harm(file.read_bytes()))
    report = repair.repair(str(path), str(tmp_path / "saved"))
    kept = [row for i, row in enumerate(rows) if not any(i in lost for lost in report.lost)]
    with mmreplay.open(tmp_path / "saved", "r") as saved:
        assert 210 <= len(saved) == len(kept) < 300
        assert_same(saved.column("obs.a"), np.stack([obs["a"] for obs, _ in kept]))
        assert_same(saved.column("next_obs.a"), np.stack([after["a"] for _, after in kept]))
