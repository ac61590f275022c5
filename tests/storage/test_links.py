"""A segment has no links until a second stream comes, and then gets those of its earlier rows."""

import numpy as np
import pytest

import mmreplay
from mmreplay.table import repair
from tests import format_reader
from tests.support import add_episode


def test_links_appear_under_a_reader_and_after_a_resume(new, path):
    with mmreplay.open(path) as replay:
        add_episode(replay, range(1001))
    assert not list(path.glob("*.link"))
    reader, writer = new("r"), new()
    add_episode(writer, range(5000, 5003), stream=3)
    add_episode(writer, range(1000, 1003))
    writer.commit()
    reader.refresh()
    assert writer.stats()["segments"] == 1
    for replay in (reader, writer):
        assert replay.column("streams").tolist() == [0] * 1000 + [3, 3, 0, 0]
        assert replay.offset([0, 999, 1000, 1001], 1).tolist() == [1, 1002, 1001, -1]
        assert replay.offset([0, 1, 1002], -1).tolist() == [-1, 0, 999]
        assert [len(episode) for episode in replay.episodes()] == [1002, 2]
    assert format_reader.read(path).transitions[1002]["back"] == 3


def test_an_idle_stream_is_followed_across_segments_without_links(new, path, tiny_segments):
    replay = new()
    add_episode(replay, [100, 101], stream=1)
    add_episode(replay, range(20))
    add_episode(replay, [101, 102], stream=1)
    replay.commit()
    assert len(list(path.glob("*.link"))) < replay.stats()["segments"]
    assert replay.get([0], n_step=2).next_obs.tolist() == [102]
    assert replay.remaining([1]).tolist() == [18]


def test_a_lost_link_file_is_not_taken_for_one_stream(path, tmp_path):
    with mmreplay.open(path) as replay:
        add_episode(replay, range(4))
        add_episode(replay, range(10, 13), stream=1)
    next(path.glob("*.link")).unlink()
    assert repair.repair(str(path), str(tmp_path / "repaired")).lost == [range(3, 5)]
    with mmreplay.open(tmp_path / "repaired", "r") as repaired:
        assert repaired.column("obs").tolist() == [0, 1, 2]


@pytest.mark.parametrize("window", [0xFFFFFFFF, 0xFFFFFF00])
def test_a_window_that_names_no_frame_is_damage(new, window):
    replay = new()
    add_episode(replay, np.zeros((2, 24, 24), np.uint8))
    store = replay._table._open_store
    segment, index = store.segments[0], store.columns.framed[0].table_file - 1
    files = [segment.pending(k)[0] for k in range(len(segment.paths))]
    files[index] = window.to_bytes(4, "little")
    segment.mark_written(1, segment.written)
    for k, data in enumerate(files):
        segment.put(k, data)
    with pytest.raises(mmreplay.DamageError, match="-window"):
        replay.get([0], fields="obs")
    replay._table.close(commit=False)
