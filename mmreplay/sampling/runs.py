"""A table of the runs that a store holds, made from its flags and rewards alone."""

from typing import Any

import numpy as np

from mmreplay._util.progress import Advance, unwatched
from mmreplay._util.values import MAX_ID, Array, Ids
from mmreplay.storage.filesets import FileSet
from mmreplay.storage.store import Store

CHUNK_ROWS = 1 << 14  # the arrays of a larger chunk would be fresh pages each time
ENDINGS: tuple[Any, ...] = (None, "terminated", "truncated")

Runs = dict[str, Array]  # by column, with the runs in order of their first ids
_OF_FIRST, _OF_LAST = ("stream", "first", "has_start", "continues"), ("last", "ending")


def runs_of(store: Store, known: Runs | None = None, advance: Advance = unwatched) -> Runs | None:
    """None if the store is empty. `known` is of an earlier commit, which it need not scan."""
    log, pieces, start = store.log, [], store.log.start
    if known is not None:
        start = max(start, int(known["last"].max()) + 1)
        pieces.append({name: column[known["first"] >= log.start] for name, column in known.items()})
        cut = known["last"][(known["first"] < log.start) & (known["last"] >= log.start)]
        for last, behind in zip(cut[:, None], log.behind(cut).tolist(), strict=True):
            first = log.offsets(last, np.array([-behind]))
            ids = log.windows(first, behind + 1, True)[0][0]
            pieces.append(_pieces(store, ids, _taken_rewards(store, ids)))
    for segment in store.segments:
        stop = min(segment.stop, log.stop)
        for at in range(max(start, segment.first), stop, CHUNK_ROWS):
            ids = np.arange(at, min(at + CHUNK_ROWS, stop))
            pieces.append(_pieces(store, ids, _rewards(store, segment, ids)))
            advance(len(ids))
    if log.start == log.stop:
        return None
    table = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
    table = _joined(table)
    order = np.argsort(table["first"])
    return {name: column[order] for name, column in table.items()}


def ids_of(store: Store, first: int, length: int = MAX_ID) -> Ids:
    """The ids of a run from `first` on: `length` of them, or all."""
    firsts = np.array([first])
    store.log.require(firsts)
    length = int(store.log.reach(firsts, length, True)[0][0])
    ids: Ids = store.log.windows(firsts, length, True)[0][0]
    return ids


def _taken_rewards(store: Store, ids: Ids) -> Array:
    return store.log.take([store.columns.index["reward"]], ids)[0]


def _rewards(store: Store, segment: FileSet, ids: Ids) -> Array:
    """Of consecutive ids. One read of their file is ten times quicker than taking each."""
    leaf = store.columns.plain[store.columns.index["reward"]]
    file = store.columns.suffixes.index("reward0")
    at, size = (int(ids[0]) - segment.first) * leaf.size, len(ids) * leaf.size
    if at + size > segment.stored()[file]:  # a writer still has some of them in memory
        return _taken_rewards(store, ids)
    return np.frombuffer(segment.read(file, at, size), leaf.dtype).reshape(len(ids), *leaf.shape)


def _pieces(store: Store, ids: Ids, rewards: Array) -> Runs:
    log = store.log
    labels, firsts, lasts = log.pieces(ids)
    terminated, truncated, _, streams = log.endings(lasts)
    is_first, continues = log.beginnings(firsts)
    log.end_batch()
    returns = np.zeros((len(firsts), *rewards.shape[1:]), np.promote_types(rewards.dtype, float))
    np.add.at(returns, labels, rewards.astype(returns.dtype))
    return {
        "stream": streams,
        "first": firsts,
        "last": lasts,
        "has_start": is_first,
        "continues": continues,
        "ending": np.where(terminated, 1, 2 * truncated),
        "length": np.bincount(labels),
        "return": returns,
    }


def _joined(table: Runs) -> Runs:
    """Joins each piece to the one before it in its stream, where it continues that."""
    order = np.lexsort((table["first"], table["stream"]))
    changes = np.diff(table["stream"][order], prepend=-1) != 0
    cuts = np.flatnonzero(~table["continues"][order] | changes)
    firsts, lasts = order[cuts], order[np.append(cuts[1:], len(order)) - 1]
    sums = {name: np.add.reduceat(table[name][order], cuts) for name in ("length", "return")}
    return sums | {k: table[k][firsts] for k in _OF_FIRST} | {k: table[k][lasts] for k in _OF_LAST}
