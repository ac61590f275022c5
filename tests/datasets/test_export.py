"""Exports, read back by us, by h5py and zarr alone, and by the real Minari and d3rlpy."""

import json
import os

import h5py
import numpy as np
import pytest
import zarr
from click.testing import CliRunner

import mmreplay
from mmreplay import export_dataset, import_dataset
from mmreplay.cli import main
from mmreplay.datasets.containers import sinks
from mmreplay.datasets.core import blocks
from tests.support import add_episode, assert_same, moving_frames
from tests.worlds import EVENTS, LAYOUTS, World
from tools.faults import workload

DESTINATIONS = {"a.h5": {}, "a.zarr": {}, "v2.zarr": {"zarr_format": 2}, "a.zarr.zip": {}}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "MAX_BLOCK_ROWS", 13)
    monkeypatch.setattr(sinks, "CHUNK_BYTES", 3000)


@pytest.fixture
def two(new):
    replay = new()
    add_episode(replay, [1.0, 2.0, 3.0], "X", rewards=[1, 2])
    add_episode(replay, [10.0, 11.0], "T", rewards=[5])
    return replay


def everything(replay, ids):
    batch = replay.get(ids, n_step=2)
    names = "obs action reward next_obs terminated truncated has_next_obs steps streams extras"
    found = {name: getattr(batch, name) for name in names.split()}
    return found | {"first": replay.column("is_first", ids), "priority": replay.priorities(ids)}


@pytest.mark.parametrize(
    ("layout", "name"),
    [*[(k, "a.h5") for k in LAYOUTS], *[("nested", n) for n in DESTINATIONS]][1:],
)
def test_our_own_formats_lose_nothing(new, tmp_path, layout, name):
    schema = {"extras": {"state": mmreplay.Field(mutable=True)}}
    replay, world = (
        new(capacity=90, sampler=mmreplay.Prioritized(0.5), schema=schema),
        World(layout),
    )
    for i in range(120):
        row = world.row(int(world.rng.choice([0, 3, 7])), world.rng.choice(EVENTS))
        replay.add(*row[:6], stream=row.stream, extras=row.extras, first=row.first, priority=i)
    replay.update_extras([100], {"state": [[1, 2]]})
    replay.metadata["note"] = ["kept", 1]
    export_dataset(replay, tmp_path / name, **DESTINATIONS[name])
    assert import_dataset(tmp_path / name, tmp_path / "back").transitions == 90
    back = new(at=tmp_path / "back")
    order = replay.ids.start + np.argsort(replay.column("streams"), kind="stable")
    assert_same(everything(back, back.ids), everything(replay, order))
    assert (back.metadata, back.sampler) == (replay.metadata, replay.sampler)
    back.update_extras([0], {"state": [[0, 0]]})


@pytest.mark.parametrize(("name", "opener"), [("a.h5", h5py.File), ("a.zarr", zarr.open_group)])
def test_frames_are_written_once_and_read_by_the_library_alone(new, tmp_path, name, opener):
    frames, replay = moving_frames(54), new()
    stacks = np.stack([frames[i : i + 4] for i in range(51)])
    add_episode(replay, stacks, "T")
    export_dataset(replay, tmp_path / name)
    root = opener(tmp_path / name, mode="r")
    assert_same(root["frames/obs"][:], frames)
    assert root["index/obs"][:].tolist() == [[i, i + 1] for i in range(50)]
    assert json.loads(root.attrs["mmreplay"])["stacks"] == {"obs": {"depth": 4, "axis": 0}}


def test_long_runs_of_stacks_come_back_from_views_of_their_frames(new, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_BLOCK_ROWS", 150)
    frames, replay = moving_frames(404), new()
    stacks = [frames[i : i + 4] for i in range(401)]
    add_episode(replay, stacks[:100], "T")
    add_episode(replay, [*stacks[110:260], None])
    add_episode(replay, stacks[260:], stream=1)
    export_dataset(replay, tmp_path / "a.h5")
    import_dataset(tmp_path / "a.h5", tmp_path / "back")
    assert_same(
        everything(new("r", at=tmp_path / "back"), replay.ids), everything(replay, replay.ids)
    )


def test_d4rl_has_the_true_successors(two, tmp_path):
    export_dataset(two, tmp_path / "d.hdf5", "d4rl")
    with h5py.File(tmp_path / "d.hdf5") as file:
        found = {key: file[key][:].tolist() for key in file}
    assert found == {
        "observations": [1, 2, 10],
        "next_observations": [2, 3, 11],
        "actions": [0, 1, 0],
        "rewards": [1, 2, 5],
        "terminals": [False, False, True],
        "timeouts": [False, True, False],
    }


@pytest.mark.parametrize("shape", [(1,), (84, 84), (4, 84, 84), (64, 64, 3)])
def test_the_real_minari_reads_every_bit(new, tmp_path, shape):
    minari = pytest.importorskip("minari")
    images, replay = (
        np.random.default_rng(0).integers(256, size=(33, *shape), dtype=np.uint8),
        new(),
    )
    add_episode(replay, images[:31], "X", rewards=range(30), extras={"value": 0.5})
    replay.add(images[31], 2, 9, images[32], True, extras={"value": 1.5})
    export_dataset(replay, tmp_path / "toy-v0", "minari")
    dataset = minari.MinariDataset(tmp_path / "toy-v0" / "data")
    long, short = dataset.iterate_episodes()
    assert (dataset.total_steps, dataset.action_space.n) == (31, 30)
    assert_same((long.observations, short.observations), (images[:31], images[31:]))
    assert (short.actions, short.rewards, short.terminations) == ([2], [9], [True])
    assert long.truncations.tolist() == [False] * 29 + [True]
    import_dataset(tmp_path / "toy-v0", tmp_path / "back")
    assert_same(
        everything(new("r", at=tmp_path / "back"), range(31)), everything(replay, range(31))
    )


def test_minari_takes_nested_observations_and_says_what_it_drops(new, tmp_path):
    minari = pytest.importorskip("minari")
    replay = new()
    add_episode(replay, [*({"a": [i], "b": (0.5, True)} for i in range(3)), None])
    summary = export_dataset(replay, tmp_path / "toy", "minari")
    (episode,) = minari.MinariDataset(tmp_path / "toy" / "data").iterate_episodes()
    assert (episode.observations["a"].tolist(), episode.truncations[-1]) == ([[0], [1], [2]], True)
    assert summary.transitions == 2 and "dropped" in str(summary)


PLAIN_KEYS = ["arm:angle", "höhe", "50%", "a b.c", ".."]
ENCODED_KEYS = {"a/b": "a%2Fb", "a%2Fb": "a%252Fb", ".": "%2E", "": "%", "%": "%25", "\0": "%00"}


@pytest.mark.parametrize("format", ["minari", "d4rl"])
def test_any_key_comes_back_and_only_those_that_must_be_are_encoded(new, tmp_path, format):
    keys, replay = [*PLAIN_KEYS, *ENCODED_KEYS], new()
    obs, after = ({key: [i + step] for i, key in enumerate(keys)} for step in (0.0, 0.5))
    replay.add(obs, (obs, 1), 0, after, True, extras=after)
    export_dataset(replay, tmp_path / "toy", format)
    import_dataset(tmp_path / "toy", tmp_path / "back")
    assert_same(everything(new("r", at=tmp_path / "back"), [0]), everything(replay, [0]))
    if format == "minari":
        (episode,) = pytest.importorskip("minari").MinariDataset(tmp_path / "toy" / "data")
        found = {name: rows[1].tolist() for name, rows in episode.observations.items()}
        assert found == {ENCODED_KEYS.get(key, key): value for key, value in after.items()}
        assert set(episode.infos) == set(episode.actions[0]) == set(found)


@pytest.mark.filterwarnings("ignore")
def test_the_real_d3rlpy_trains_on_every_transition(two, new, tmp_path):
    d3rlpy = pytest.importorskip("d3rlpy")
    export_dataset(two, tmp_path / "d.h5", "d3rlpy")
    with open(tmp_path / "d.h5", "rb") as file:
        theirs = d3rlpy.dataset.ReplayBuffer.load(file, d3rlpy.dataset.InfiniteBuffer())
    steps = [theirs.transition_picker(*theirs.buffer[i]) for i in range(theirs.transition_count)]
    found = [(s.observation[0], s.reward[0], s.next_observation[0], s.terminal) for s in steps]
    assert found == [(1, 1, 2, 0), (2, 2, 3, 0), (10, 5, 0, 1)]
    import_dataset(tmp_path / "d.h5", tmp_path / "back")
    assert new("r", at=tmp_path / "back").column("has_next_obs").tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({}, [0, 2, 4, 6, 1, 3, 5, 7]),
        ({"ids": range(3, 7)}, [4, 6, 3, 5]),
        ({"episodes": [-1, 0]}, [0, 2, 5, 7]),
        ({"min_return": 10}, [4, 6, 5, 7]),
    ],
)
def test_selections_come_out_episode_by_episode(new, tmp_path, selection, expected):
    replay = new()
    for i in range(8):
        replay.add(i, 0, i, i + 2, i % 4 > 1, stream=i % 2)
    export_dataset(replay, tmp_path / "a.h5", **selection)
    with h5py.File(tmp_path / "a.h5") as file:
        assert file["id"][:].tolist() == expected


def test_a_fraction_is_seeded_whole_episodes_in_both_directions(new, tmp_path):
    replay, rows, found = new(), np.arange(120), []
    replay.extend(rows, rows, rows, rows + 1, rows % 3 == 2)
    export_dataset(replay, tmp_path / "all.h5", "d4rl")
    for seed in (1, 1, 2):
        export_dataset(replay, tmp_path / "a.h5", fraction=0.25, seed=seed, force=True)
        import_dataset(tmp_path / "all.h5", tmp_path / "b", fraction=0.25, seed=seed, force=True)
        with h5py.File(tmp_path / "a.h5") as file:
            found.append(file["id"][:].tolist())
        assert new("r", at=tmp_path / "b").column("obs").tolist() == found[-1]
        assert (np.reshape(found[-1], (10, 3)) % 3 == [0, 1, 2]).all()
    assert found[0] == found[1] != found[2]


def test_a_live_store_gives_one_commit_while_the_writer_evicts(path, tmp_path, monkeypatch):
    append = sinks.Sink.append

    def append_while_writing(*arguments):
        workload.step(writer)
        writer.commit()
        append(*arguments)

    with workload.small_segments(), workload.open_writer(path) as writer:
        for _ in range(50):
            workload.step(writer)
        monkeypatch.setattr(sinks.Sink, "append", append_while_writing)
        export_dataset(writer, tmp_path / "a.h5", "d4rl")
        assert writer.ids.start > 20
    with h5py.File(tmp_path / "a.h5") as file:
        assert sorted(file["actions"]) == list(range(10, 50))
        assert_same(
            file["observations"][:], np.stack([workload.transition(i)[0] for i in file["actions"]])
        )


@pytest.mark.parametrize("name", DESTINATIONS)
def test_an_interrupted_export_leaves_what_was_there(two, tmp_path, monkeypatch, name):
    def interrupt(_):
        raise KeyboardInterrupt

    export_dataset(two, tmp_path / name, episodes=[0])
    with pytest.raises(FileExistsError, match="force"):
        export_dataset(two, tmp_path / name)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sinks.Sink, "finish", interrupt)
        export_dataset(two, tmp_path / name, force=True)
    assert sorted(os.listdir(tmp_path)) == sorted([name, "store"])
    assert import_dataset(tmp_path / name, tmp_path / "back").transitions == 2
    assert export_dataset(two, tmp_path / name, force=True).transitions == 3


def test_mistakes_are_refused_and_force_spares_other_folders(two, path, tmp_path):
    for dest, options, message in [
        (tmp_path / "a.bin", {}, "suffix"),
        (tmp_path / "a.h5", {"min_return": 99}, "nothing to export"),
        (tmp_path / "a.h5", {"episodes": [2]}, "no number 2"),
        (tmp_path, {"format": "zarr", "force": True}, "not a dataset"),
        (path, {"format": "zarr", "force": True}, "not a dataset"),
    ]:
        with pytest.raises(mmreplay.Error, match=message):
            export_dataset(two, dest, **options)
    assert os.listdir(tmp_path) == ["store"]


def test_the_commands(two, path, tmp_path):
    def run(*arguments):
        return CliRunner().invoke(main, list(map(str, arguments)))

    two.commit()
    assert (
        "2 transitions in 2 episodes"
        in run("export", path, tmp_path / "a.h5", "--ids", "1:", "--format", "d4rl").output
    )
    assert "pass --force" in run("export", path, tmp_path / "a.h5").output
    fields = (
        "--field",
        "obs=next_observations",
        "--field",
        "next_obs=",
        "--field",
        "extras=",
        "--json",
    )
    assert (
        json.loads(run("import", tmp_path / "a.h5", tmp_path / "b", *fields).output)["format"]
        == "d4rl"
    )
    assert mmreplay.open(tmp_path / "b", "r").column("obs").tolist() == [3, 11]
    assert run("import", tmp_path / "a.h5", tmp_path / "b").exit_code == 1


@pytest.mark.parametrize("format", ["hdf5", "zarr", "d4rl", "minari", "d3rlpy"])
def test_the_stores_of_the_classic_classes_export(tmp_path, format):
    from tests.classic.test_common import CLASSES

    for number, (kind, (arguments, add, _)) in enumerate(CLASSES.items()):
        with kind(*arguments) as memory:
            for i in range(6):
                add(memory, i)
            written = export_dataset(memory.replay, tmp_path / f"{number}", format).transitions
        assert (
            import_dataset(tmp_path / f"{number}", tmp_path / f"back{number}").transitions
            == written
            >= 5
        )
