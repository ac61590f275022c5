"""Where episodes begin and end is read from the file, or else the guess is named."""

import numpy as np
import pytest

import mmreplay
from tests.datasets.test_import import ROWS, dopamine, hdf5, padded
from tests.datasets.test_traps import STEPS


@pytest.mark.parametrize(
    ("terminals", "expected"),
    [
        ([0, 1, 1, 0, 1, 1], "^10>11 11>12 12>?T ^20>21 21>22 22>?T"),
        ([1, 0, 0, 0, 0, 1], "^10>11 11>12 12>?X ^20>21 21>22 22>?T"),
    ],
)
def test_only_episode_terminals_end_an_episode_of_d3rlpy_1(imported, tmp_path, terminals, expected):
    arrays = {"observations": [10, 11, 12, 20, 21, 22], "actions": [0] * 6, "rewards": [0] * 6}
    arrays |= {"terminals": terminals, "episode_terminals": [0, 0, 1, 0, 0, 1]}
    assert imported(hdf5(tmp_path / "d", arrays | {"discrete_action": True})) == expected
    assert "those flags are ignored" in imported.notes and "before 1.0" in imported.notes


@pytest.mark.parametrize(
    ("marks", "note"),
    [
        ({"terminals": ROWS == 2, "episode_ends": [7]}, "'episode_ends' ends no episode"),
        ({"terminals": ROWS > 5, "timeouts": ROWS == 0}, "directly follow another"),
        ({"terminals": ROWS / 10, "timeouts": ROWS == 0}, "other than 0 and 1"),
        ({"masks": ROWS != 2, "dones_float": ROWS == 2}, "No key says which steps terminate"),
        ({"done": ROWS == 7, "obs_tp1": ROWS + 1}, "No key is next_obs"),
    ],
)
def test_a_doubtful_flag_or_a_missing_role_is_named(imported, npz, marks, note):
    imported(npz(STEPS | marks))
    assert note in imported.notes


def transitions(rows, **others):
    """Of episodes of 20 steps, whose observations are their rows' numbers."""
    rows = np.asarray(rows)
    steps = {"obs": rows, "next_obs": rows + 1, "act": rows, "rew": rows}
    return steps | {"terminals": rows % 20 == 19} | others


def test_shuffled_transitions_are_given_no_history(npz, path, new):
    rows = np.random.default_rng(0).permutation(2242)
    assert (np.diff(rows) == 1).any()
    summary = mmreplay.import_dataset(npz(transitions(rows)), path)
    assert "shuffled" in str(summary)
    replay = new("r")
    batch = replay.get(replay.ids, n_step=3)
    assert (batch.obs == rows).all() and (batch.next_obs == rows + 1).all()
    assert not replay.column("is_first").any()
    with pytest.raises(KeyError):
        replay.get([5], history=2)


@pytest.mark.parametrize(
    ("arrays", "starts", "note"),
    [
        (transitions([0, 40, 1, 41, 2, 42]), [], "take turns"),
        (transitions([*range(30), 50, 35, 59, 44]), [], "dropped or shuffled"),
        (transitions([7, 0, 3, 5, 20], is_first=[0, 1, 0, 0, 1]), [0, 20], "not in the order"),
        (transitions([0, 1, 2, 5, 6, 7], timeouts=[0, 0, 0, 0, 0, 1]), [0], "In places"),
        (transitions([0, 1, 2, 5, 6, 7]), [0, 5], "taken to start"),
    ],
)
def test_a_row_that_does_not_go_on_from_the_last(imported, npz, arrays, starts, note):
    imported(npz(arrays))
    assert imported.replay.column("obs")[imported.replay.column("is_first")].tolist() == starts
    assert note in imported.notes


def test_successors_of_a_wider_dtype_are_no_breaks(imported, npz):
    obs = np.arange(8) / 10
    source = npz(STEPS | {"obs": np.float32(obs[:-1]), "next_obs": obs[1:], "done": ROWS == 7})
    assert imported(source).count("^") == 1 and "next_obs" not in imported.notes


def test_a_break_within_a_demo_starts_no_episode(imported, tmp_path):
    demo = {"obs/a": [1, 2, 4, 5], "next_obs/a": [2, 3, 5, 6], "actions": [0] * 4}
    source = hdf5(tmp_path / "r", {f"data/demo_0/{k}": v for k, v in demo.items()})
    assert imported(source, "a") == "^1>2 2>3 4>5 5>6X"
    assert "In places" in imported.notes


GRID = np.array([[1.0, 2, 3, 4], [11, 12, 13, 14]])[..., None]
BY_STEPS = {"obs": GRID[:, :3], "act": GRID[:, :3], "rew": GRID[:, :3], "cost": GRID[:, :3, 0]}
LAST = np.array([[0, 0, 1], [0, 0, 0]])


@pytest.mark.parametrize(
    ("others", "options", "expected"),
    [
        ({"next_obs": GRID[:, 1:]}, {}, "^1>2 2>3 3>4X ^11>12 12>13 13>14X"),
        ({"obs": GRID, "terminals": [1, 0]}, {}, "^1>2 2>3 3>4T ^11>12 12>13 13>14X"),
        ({"terminals": LAST[..., None]}, {}, "^1>2 2>3 3>?T ^11>12 12>13 13>?X"),
        ({}, {"max_episode_steps": 3}, "^1>2 2>3 3>?X ^11>12 12>13 13>?X"),
    ],
)
def test_episodes_by_steps_are_read_as_such(imported, npz, others, options, expected):
    assert imported(npz(BY_STEPS | others), **options) == expected
    assert imported.replay.column("reward").tolist() == [1, 2, 3, 11, 12, 13]
    assert imported.replay.column("cost").tolist() == [1, 2, 3, 11, 12, 13]
    assert "2 episodes of 3 steps" in imported.notes


def test_many_episodes_by_steps_in_hdf5(tmp_path, path):
    obs = np.arange(257 * 26.0).reshape(257, 26, 1)
    arrays = {"obs": obs[:, :-1], "next_obs": obs[:, 1:], "act": obs[:, 1:], "rew": obs[:, 1:]}
    summary = mmreplay.import_dataset(hdf5(tmp_path / "a", arrays), path)
    assert (summary.transitions, summary.episodes) == (257 * 25, 257)


def test_two_leading_axes_of_another_meaning_are_named(imported, npz):
    agents = BY_STEPS | {"next_obs": GRID[:, :3] + 10}
    assert imported(npz(agents | {"terminals": [0, 1]})) == "^1>11 11>21T"
    assert "(2, 3, 1)" in imported.notes and "one transition" in imported.notes
    with pytest.raises(mmreplay.Error, match=r"more than one end flag.*\(2, 3\)"):
        imported(npz(agents | {"terminals": LAST}))
    with pytest.raises(mmreplay.Error, match="padding"):
        imported(npz(BY_STEPS | {"next_obs": GRID[:, 1:], "terminals": LAST[:, ::-1]}))


@pytest.mark.parametrize("has_sentinels", [True, False])
@pytest.mark.parametrize("cut", ["$store$_observation", "invalid_range"])
def test_a_dopamine_run_that_was_killed_while_saving(imported, tmp_path, has_sentinels, cut):
    rows, folder = padded([1, 2], [3, 4]), tmp_path / "checkpoints"
    for suffix, count in enumerate([3, 4, 5, 8]):
        dopamine(folder, suffix, rows[:count], capacity=20)
        if has_sentinels and suffix < 3:
            (folder / f"sentinel_checkpoint_complete.{suffix}").write_text("done")
    (folder / "$store$_terminal_ckpt.0.gz").unlink()
    (folder / f"{cut}_ckpt.3.gz").write_bytes((folder / f"{cut}_ckpt.3.gz").read_bytes()[:30])
    if cut != "invalid_range":
        (folder / "add_count_ckpt.3.gz").unlink()
    assert imported(tmp_path) == "^1>2 2>?T"
    assert "Checkpoint 3 " in imported.notes and "only 2 is read" in imported.notes


def logged(folder, rows, capacity):
    """As the logger of batch_rl saves: one row before each lap's end, and once more at last."""
    laps = range(capacity - 1, len(rows) + 1, capacity)
    for suffix, count in enumerate(laps):
        dopamine(folder, suffix, rows[:count], capacity=capacity)
    return dopamine(folder, len(laps), rows, len(rows) % capacity, capacity)


@pytest.mark.parametrize("capacity", [20, 30, 49, 25, 17, 60])
def test_the_final_log_of_dqn_replay_goes_on_from_the_last_lap(imported, tmp_path, capacity):
    steps = " ".join(f"{frame}>{frame + 1}" for frame in range(1, 47))
    assert imported(logged(tmp_path / "a", padded(range(1, 48)), capacity)) == f"^{steps} 47>?T"
    assert "left out" not in imported.notes


def test_a_final_log_after_a_lap_that_was_never_saved(imported, tmp_path):
    rows = padded(range(1, 18))
    dopamine(tmp_path / "a", 0, rows[:7])
    assert imported(dopamine(tmp_path / "a", 1, rows, added=3)) == (
        "^1>2 2>3 3>4 4>5 5>? 15>16 16>17 17>?T"
    )
    assert "not joined" in imported.notes and "final log" in imported.notes
