import json
import tempfile
from functools import partial

import numpy as np
import pytest
import tqdm

import mmreplay
from mmreplay._util import progress


def test_atari_figures_leave_no_trace(cli, contents, store, tmp_path, monkeypatch):
    cli("record", "ALE/Pong-v5", store, "--steps", 200, "--envs", 2)
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    before = contents(store)
    report = json.loads(cli("bench", store, "--json").stdout)
    assert contents(store) == before
    assert not contents(scratch)
    on_disk = sum(len(data) for data, _ in before.values())
    assert report["bytes_per_transition"] == pytest.approx(on_disk / 200, rel=0.01)
    assert (report["raw_frame_bytes"], report["obs_pair_bytes"]) == (7056, 56448)
    assert report["raw_frame_ratio"] == pytest.approx(7056 * 200 / on_disk, rel=0.01)
    assert 0 < report["add_transitions"] <= 200
    for name in "open", "first_batch", "sample_32", "sample_512", "add":
        assert report[f"{name}_seconds"] > 0


def test_nested_fields_extras_and_unknown_successors(cli, store):
    obs = {"camera": np.ones((20, 20), np.uint8), "joints": (np.zeros(3), 1)}
    with mmreplay.open(store, capacity=8, codec="raw", schema={"reward": "float64"}) as replay:
        for t in range(12):
            next_obs = obs if t % 3 else None
            replay.add(obs, {"arm": 0.5}, 1e300, next_obs, False, stream=t % 2, extras={"t": t})
    text = " ".join(cli("bench", store).stdout.split())
    assert "one raw frame 432 B" in text
    assert "raw obs + next_obs 864 B" in text
    assert "mean of 8," in text


def test_vector_observations(cli, store):
    cli("record", "CartPole-v1", store, "--steps", 100)
    assert "one raw frame 16 B" in " ".join(cli("bench", store).stdout.split())


def test_progress_is_shown_only_on_a_terminal(cli, store, monkeypatch):
    cli("record", "CartPole-v1", store, "--steps", 3000)
    eager = partial(tqdm.tqdm, mininterval=0)
    monkeypatch.setattr(tqdm, "tqdm", lambda **options: eager(**options | {"delay": 0}))
    assert cli("bench", store).stderr == ""
    monkeypatch.setattr(progress, "is_watched", lambda: True)
    result = cli("bench", store, "--json")
    shares = [int(bar.split("%")[0]) for bar in result.stderr.split("measuring:")[1:]]
    assert shares == sorted(shares) and (shares[0], shares[-1]) == (0, 100)
    assert len(set(shares)) > 5
    assert json.loads(result.stdout)["transitions"] == 3000


def test_an_empty_store_is_an_error(refusal, store):
    mmreplay.open(store).close()
    assert "is empty" in refusal("bench", store)
