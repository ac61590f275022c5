"""`verify`, `repair` and `snapshot`."""

import json

import numpy as np
import pytest

import mmreplay
from tests.support import add_episode


@pytest.fixture
def still(store):
    """One run of equal observations, so that only the ids tell its steps apart."""
    with mmreplay.open(store, capacity=5000) as replay:
        zeros = np.zeros(2000)
        replay.extend(zeros, np.arange(2000), zeros, zeros, False)
        replay.metadata["note"] = "kept"
    return store


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 4
    file.write_bytes(data)


def test_a_sound_store_verifies_while_it_is_written(cli, still):
    with mmreplay.open(still) as replay:
        replay.add(0, 0, 0, 0, False)
        assert cli("verify", still).stdout == "All 2,000 transitions are intact.\n"


def test_verify_names_the_file_and_the_ids(cli, still):
    file = min(still.glob("*.action0"))
    flip(file, 5000)
    result = cli("verify", still, status=1)
    assert file.name in result.stdout and "lost ids 512 to 1023" in result.stdout
    assert "mmreplay repair" in result.stderr
    report = json.loads(cli("verify", still, "--json", status=1).stdout)
    assert (report["intact"], report["lost"]) == (1488, [{"start": 512, "stop": 1024}])


def test_repair_keeps_the_rest_breaks_the_run_and_leaves_the_source(cli, still, contents, tmp_path):
    flip(min(still.glob("*.action0")), 5000)
    before = contents(still)
    assert "lost 512" in cli("repair", still, tmp_path / "new").stdout
    assert contents(still) == before
    with mmreplay.open(tmp_path / "new") as replay:
        assert replay.column("action").tolist() == [*range(512), *range(1024, 2000)]
        assert replay.get([0, 512], n_step=9999).steps.tolist() == [512, 976]
        assert (replay.capacity, replay.metadata) == (5000, {"note": "kept"})
        with pytest.raises(KeyError, match="history"):
            replay.get([512], history=2)


def test_a_missing_file_costs_only_its_segment(cli, store, tmp_path, tiny_segments):
    with mmreplay.open(store) as replay:
        add_episode(replay, range(13))
    sorted(store.glob("*.reward0"))[1].unlink()
    assert "missing\nlost ids 4 to 7" in cli("repair", store, tmp_path / "new").stdout
    assert mmreplay.open(tmp_path / "new", "r").column("obs").tolist() == [0, 1, 2, 3, 8, 9, 10, 11]


@pytest.mark.parametrize("at", [3, 15, 35, 55, 400, -1])
def test_a_flipped_bit_in_the_header_costs_nothing(cli, still, tmp_path, at):
    flip(still / "index.json", at)
    assert "index.json" in cli("verify", still, status=1).stdout
    cli("repair", still, tmp_path / "new")
    assert len(mmreplay.open(tmp_path / "new", "r")) == 2000


def test_a_header_beyond_mending_and_a_taken_destination_are_refused(refusal, still, tmp_path):
    assert "never overwritten" in refusal("repair", still, still)
    (still / "index.json").write_text("{")
    assert "index.json is damaged" in refusal("repair", still, tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_snapshot_copies_the_last_commit_of_a_live_store(cli, refusal, still, tmp_path):
    with mmreplay.open(still) as replay:
        replay.add(0, 0, 0, 0, False)
        assert "2,000" in cli("snapshot", still, tmp_path / "saved").stdout
        assert "never overwritten" in refusal("snapshot", still, tmp_path / "saved")
    assert mmreplay.open(tmp_path / "saved", "r").column("action").tolist() == list(range(2000))


@pytest.mark.parametrize("journal", [None, "priorities", "extras.h"])
def test_repair_carries_priorities_and_write_backs_or_says_they_are_lost(
    cli, store, tmp_path, journal
):
    options = {
        "sampler": mmreplay.Prioritized(),
        "schema": {"extras": {"h": mmreplay.Field(mutable=True)}},
    }
    with mmreplay.open(store, capacity=3, **options) as replay:
        add_episode(replay, range(6), extras={"h": 0})
        replay.update_priorities([3], [0.5])
        replay.update_extras([4], {"h": [7]})
    if journal:
        name = json.loads((store / "index.json").read_text())["journals"][journal][0]["name"]
        flip(store / f"{name}.journal", -1)
    assert ("are lost" in cli("repair", store, tmp_path / "new").stdout) == bool(journal)
    with mmreplay.open(tmp_path / "new") as replay:
        assert replay.priorities().tolist() == [1, 1 if journal == "priorities" else 0.5, 1]
        assert replay.column("h").tolist() == [0, 0, 0 if journal == "extras.h" else 7]
