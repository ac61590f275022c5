"""What a release has pickled keeps loading.

`python -m tests.test_golden_pickles ZIP`, run with a release installed, writes its pickles.
"""

import pickle
import shutil
import struct
import sys
import tempfile
import zipfile
from operator import sub
from pathlib import Path

import numpy as np
import pytest

import mmreplay

GOLDEN = Path(__file__).with_name("golden") / "pickles-0.1.0.zip"
PLACE = "/store"  # It stands for the store's path in each pickle.
SAMPLER = mmreplay.Prioritized(0.7, stratified=True)


def settings():
    return [
        mmreplay.Field((2, 3), "uint8", mutable=True),
        mmreplay.Stack(4, -1),
        mmreplay.Uniform(),
        SAMPLER,
        mmreplay.Hindsight(sub, "final", 0.5, achieved_key="at"),
        mmreplay.Summary("hdf5", 3, 1, ["A note."]),
    ]


def with_path(data, old, new):
    """Protocol 3 has no frames, so a text can be swapped for one of another length."""
    old, new = (b"X" + struct.pack("<I", len(path)) + path.encode() for path in (old, new))
    return data.replace(old, new)


@pytest.fixture
def load(tmp_path):
    shutil.unpack_archive(GOLDEN, tmp_path)

    def load(name):
        data = (tmp_path / f"{name}.pickle").read_bytes()
        return pickle.loads(with_path(data, PLACE, str(tmp_path / "store")))

    return load


def assert_rows(batch):
    assert (np.asarray(batch.obs)[:, 0] == np.asarray(batch.ids)).all()
    assert (np.asarray(batch.next_obs) == np.asarray(batch.obs) + 1).all()


def test_settings_and_errors(load):
    assert load("settings") == settings()
    error = load("error")
    assert isinstance(error, mmreplay.Error) and isinstance(error, KeyError)


def test_a_reader_and_what_it_returned(load):
    reader, episode, batch = load("reader"), load("episode"), load("batch")
    assert (len(reader), reader.sampler) == (10, SAMPLER)
    assert batch.ids.tolist() == [2, 3] and batch.target(0).tolist() == [2, 3]
    assert episode.ids.tolist() == [5, 6, 7, 8, 9] and "length=5" in repr(episode)
    for found in (reader.sample(8), batch, episode.get()):
        assert_rows(found)


def test_a_mix_of_readers(load):
    batch = load("mix").sample(8)
    assert batch.source.tolist() == [0] * 2 + [1] * 6
    assert_rows(batch)


def test_what_the_integrations_pickle(load):
    from mmreplay.integrations.ray import RateLimit

    assert load("limit") == RateLimit(4.0, 100, 50)
    assert_rows(load("tensors"))
    batches = list(load("dataset"))
    assert len(batches) == 3
    assert_rows(batches[0])


def objects(path):
    from mmreplay.integrations.ray import RateLimit
    from mmreplay.integrations.torch import ReplayDataset, to_torch

    with mmreplay.open(path, seed=0) as replay:
        for t in range(10):
            replay.add(np.full(300, t, np.uint8), t, t, np.full(300, t + 1, np.uint8), t % 5 == 4)
    reader = mmreplay.open(path, "r", sampler=SAMPLER)
    with pytest.raises(KeyError) as caught:
        reader.get([99])
    return {
        "settings": settings(),
        "error": caught.value,
        "reader": reader,
        "batch": reader.get([2, 3]),
        "episode": reader.episodes()[1],
        "mix": mmreplay.mix([reader, mmreplay.open(path, "r")], [1, 3]),
        "limit": RateLimit(4.0, 100, 50),
        "tensors": to_torch(reader.get([2, 3])),
        "dataset": ReplayDataset(path, 4, batches=3),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(sys.argv[1], "x") as archive:
        store = Path(folder).resolve() / "store"
        for name, value in objects(store).items():
            data = pickle.dumps(value, protocol=3)
            archive.writestr(f"{name}.pickle", with_path(data, str(store), PLACE))
        for file in store.iterdir():
            archive.write(file, f"store/{file.name}")
