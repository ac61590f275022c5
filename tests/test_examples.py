"""The programs in examples/ run, and those that say so survive being killed."""

import os
import subprocess
import sys

import numpy as np
import torch

import mmreplay
from tests.support import ROOT, assert_same


def start(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *map(str, arguments)]
    env = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)


def finish(name, *arguments):
    with start(name, *arguments) as child:
        output = child.stdout.read()
    assert child.returncode == 0
    return output


def kill_after(step, name, *arguments):
    """Kills the example at the first end of an episode past that step."""
    with start(name, *arguments) as child:
        for line in child.stdout:
            if line.startswith("step") and int(line.split()[1][:-1]) > step:
                child.kill()
    assert child.returncode == -9


def test_cartpole_killed_and_resumed_ends_as_an_unbroken_run(tmp_path):
    options = "--steps=1500 --capacity=700 --learning-starts=100 --explore-steps=300"
    options = [*options.split(), "--checkpoint-every=250", "--target-every=200"]
    finish("cartpole_dqn.py", tmp_path / "whole", *options)
    kill_after(520, "cartpole_dqn.py", tmp_path / "broken", *options)
    assert "Resumed at step" in finish("cartpole_dqn.py", tmp_path / "broken", *options)

    whole, broken = (tmp_path / name for name in ("whole", "broken"))
    a, b = (torch.load(run / "checkpoint-000000001500/model.pt")["q"] for run in (whole, broken))
    torch.testing.assert_close(a, b, rtol=0, atol=0)
    a, b = (mmreplay.open(run / "replay", "r") for run in (whole, broken))
    assert_same((a.column("obs"), a.priorities()), (b.column("obs"), b.priorities()))


def test_atari_resumes_with_its_whole_replay(tmp_path):
    options = [
        "--game=breakout",
        "--learning-starts=80",
        "--checkpoint-every=100",
        "--batch-size=2",
    ]
    kill_after(100, "atari_dqn.py", tmp_path, *options)
    saved = max(tmp_path.glob("breakout/checkpoint-*/model.pt")).parent
    with mmreplay.open(saved / "replay", "r") as replay:
        held, screens = len(replay), replay.column("next_obs")
    output = finish("atari_dqn.py", tmp_path, *options, f"--steps={held + 10}")
    assert f"Resumed at step {held} with {held} transitions" in output
    with mmreplay.open(tmp_path / "breakout/replay", "r") as replay:
        assert len(replay) == held + 10 > 100
        assert np.array_equal(replay.column("next_obs", range(held)), screens)
        assert all(episode.ending for episode in replay.episodes()[:-1])  # none was cut in two
        assert len(set(replay.priorities())) > 2


def test_offline_training_learns_from_an_imported_dataset(tmp_path):
    obs = np.random.default_rng(0).normal(size=(2001, 3))
    ends = np.arange(2000) % 100 == 99
    np.savez(tmp_path / "d.npz", obs=obs, action=obs[:-1].argmax(1), reward=ends * 1.0, done=ends)
    output = finish("offline.py", tmp_path / "d.npz", tmp_path / "run", "--epochs=6")
    losses = [float(line.split()[-1]) for line in output.splitlines() if line.startswith("epoch")]
    assert losses[-1] < losses[0] / 2
