"""`mmreplay.open`."""

from collections.abc import Mapping
from typing import Literal

from mmreplay._util.state import Seed
from mmreplay._util.values import PathLike, absolute_path, one_of
from mmreplay.errors import ArgumentError, CastError
from mmreplay.replay import Replay
from mmreplay.sampling.samplers import Sampler
from mmreplay.table.opening import Options, open_reader, open_writer


def open(
    path: PathLike | None,
    mode: Literal["a", "x", "r"] = "a",
    *,
    capacity: int | None = None,
    seed: Seed = None,
    schema: Mapping[str, object] | None = None,
    stack: object = "auto",
    codec: str | Mapping[str, str] = "auto",
    sampler: Sampler | None = None,
    commit_every: float | None = 5.0,
    restore: PathLike | None = None,
    threads: int = 4,
) -> Replay:
    """Opens the store in the folder `path`, or a temporary one if that is None.

    Mode "a" creates or resumes, "x" must create, and "r" only reads. On resume, what is left out
    is as stored, and the stored generator goes on whatever `seed` is. `restore` first makes the
    store equal to that snapshot, atomically. Up to `threads` threads decode a batch, but no more
    than the process has cores.
    """
    one_of(mode, "mode", ("a", "x", "r"))
    options = Options(
        capacity=capacity,
        schema=schema,
        stack=stack,
        codec=codec,
        sampler=sampler,
        threads=threads,
        commit_every=commit_every,
    )
    folder = None if path is None else absolute_path(path)
    if mode != "r":
        source = None if restore is None else absolute_path(restore, "restore")
        return open_writer(folder, options, seed, source, Replay, must_create=mode == "x")
    if folder is None:
        raise CastError('path: mode="r" needs the path of a store, got None')
    if restore is not None:
        raise ArgumentError('restore: mode="r" changes nothing; open the snapshot itself')
    return Replay(open_reader(folder, options, seed))
