"""Pickles of every protocol load, and small ones that ask for much memory do not."""

import codecs
import io
import pickle
import tracemalloc
from collections import OrderedDict

import numpy as np
import pytest

from mmreplay._util import pickles
from mmreplay.errors import FormatError
from tests.support import assert_same

RECONSTRUCT, EMPTY = np.zeros(0).__reduce__()[:2]
SCALAR = np.float32(0).__reduce__()[0]
TEXT, NUMBERS, HUGE = "x" * 20_000, list(range(1_000)), 1 << 27


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def repeated(*reduced):
    return pickle.dumps([Call(*reduced) for _ in range(2_000)], 4)


def shared(wrap):
    tree = 0
    for _ in range(10):
        tree = wrap([tree] * 8)
    return pickle.dumps({"obs": tree}, 4)


GREEDY = {
    "memo": pickle.NONE + pickle.LONG_BINPUT + (HUGE // 8).to_bytes(4, "little") + pickle.STOP,
    "text memo": b"Np%d\n." % (HUGE // 8),
    "frame": pickle.FRAME + HUGE.to_bytes(8, "little") + pickle.NONE + pickle.STOP,
    "bytes": pickle.BINBYTES8 + HUGE.to_bytes(8, "little") + pickle.STOP,
    "bytearray": pickle.BYTEARRAY8 + HUGE.to_bytes(8, "little") + pickle.STOP,
    "shape": pickle.dumps(Call(RECONSTRUCT, EMPTY, (1, ("x", HUGE), np.dtype("u1"), False, b""))),
    "encodings": repeated(codecs.encode, (TEXT, "latin1")),
    "arrays": repeated(RECONSTRUCT, EMPTY, (1, (len(TEXT),), np.dtype("u1"), False, TEXT)),
    "scalars": repeated(SCALAR, (np.dtype("U5000"), TEXT[:5000].encode("utf-32-le"))),
    "sets": repeated(set, (NUMBERS,)),
    "dicts": repeated(OrderedDict, (dict.fromkeys(NUMBERS),)),
    "shared dicts": shared(lambda parts: dict(enumerate(parts))),
    "shared tuples": shared(tuple),
}


@pytest.mark.parametrize("name", GREEDY)
def test_a_small_pickle_gets_little_memory(tmp_path, name):
    (tmp_path / "p").write_bytes(GREEDY[name])
    tracemalloc.start()
    try:
        with open(tmp_path / "p", "rb") as file, pytest.raises(FormatError):
            pickles.load(file, "p")
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_what_numpy_pickles_comes_back(protocol):
    frames = np.random.default_rng(0).integers(256, size=(300, 64, 64), dtype=np.uint8)
    arrays = {"frames": frames, "twice": frames, "inner": OrderedDict(a=np.float16([1, 2]))}
    others = {"ends": set(np.arange(400)), "words": [str(i) for i in range(400)], "big": 2**3000}
    found = pickles.load(io.BytesIO(pickle.dumps(arrays | others, protocol)), "p")
    assert {key: found.pop(key) for key in others} == others
    assert_same(found, arrays | {"inner": dict(arrays["inner"])})


def test_a_pickle_of_python_2():
    data = (
        b"cnumpy.core.multiarray\n_reconstruct\np1\n(cnumpy\nndarray\np2\n(I0\ntS'b'\ntRp3\n"
        b"(I1\n(L2L\ntcnumpy\ndtype\np4\n(S'u1'\nI0\nI1\ntRp5\n(I3\nS'|'\nNNNI-1\nI-1\nI0\ntb"
        b"I00\nS'\\x01\\xff'\ntb."
    )
    assert pickles.load(io.BytesIO(data), "p").tolist() == [1, 255]
