"""`open`: checking the settings, and creating or resuming a store under them."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from mmreplay import kernel, state
from mmreplay import schema as schemas
from mmreplay.errors import ArgumentError, CastError
from mmreplay.handle import Handle
from mmreplay.replay import Replay, open_reader
from mmreplay.sampling import samplers
from mmreplay.sampling.samplers import Sampler
from mmreplay.schema import Declared
from mmreplay.storage import snapshot, stacks
from mmreplay.storage.claim import claim, has_store
from mmreplay.storage.folder import Folder, explained
from mmreplay.storage.header import CODECS, Header
from mmreplay.storage.lock import Lock
from mmreplay.storage.store import Store
from mmreplay.storage.writer import Writer
from mmreplay.values import absolute_path, one_of, real_number, whole_number


@dataclass(frozen=True)
class _Settings:
    """What the caller asked for. None and "auto" leave a stored setting as it is."""

    capacity: int | None
    declared: Declared | None
    stack: Any
    codec: str
    sampler: Sampler | None
    threads: int
    commit_every: float | None

    def check(self, header: Header) -> None:
        if header.columns.schema is not None:
            schemas.check_declared(self.declared or {}, header.columns.schema)
            stacks.declared_stacks(self.stack, header.columns.observed)

    def apply(self, header: Header) -> None:
        self.check(header)
        if self.declared is not None and header.columns.schema is None:
            header.declared = self.declared
        header.capacity = self.capacity or header.capacity
        header.stack = (
            header.stack if self.stack == "auto" and header.columns.schema else self.stack
        )
        header.codec = header.codec if self.codec == "auto" else self.codec


def open(
    path: str | os.PathLike[str] | None,
    mode: Literal["a", "x", "r"] = "a",
    *,
    capacity: int | None = None,
    seed: Any = None,
    schema: Mapping[str, Any] | None = None,
    stack: Any = "auto",
    codec: Literal["auto", "raw", "zstd"] = "auto",
    sampler: Sampler | None = None,
    commit_every: float | None = 5.0,
    restore: str | os.PathLike[str] | None = None,
    threads: int = 4,
) -> Replay:
    """Opens the store in the folder `path`, or a temporary one if that is None.

    Mode "a" creates or resumes, "x" must create, and "r" only reads. On resume, what is left out
    is as stored, and the stored generator goes on whatever `seed` is. `restore` first makes the
    store equal to that snapshot, atomically. Up to `threads` threads decode a batch, but no more
    than the process has cores.
    """
    one_of(mode, "mode", ("a", "x", "r"))
    settings = _Settings(
        None if capacity is None else whole_number(capacity, "capacity", 1),
        None if schema is None else schemas.declare(schema),
        stacks.declare(stack),
        one_of(codec, "codec", CODECS),
        None if sampler is None else samplers.checked(sampler),
        whole_number(threads, "threads", 1, 64),
        None if commit_every is None else real_number(commit_every, "commit_every", 0.0),
    )
    if codec == "zstd":
        kernel.load_zstd()
    if mode == "r":
        if path is None:
            raise CastError('path: mode="r" needs the path of a store, got None')
        if restore is not None:
            raise ArgumentError('restore: mode="r" changes nothing; open the snapshot itself')
        return _checked_reader(absolute_path(path), seed, settings)

    rng = state.new_generator(seed)
    source = None
    if restore is not None:  # all that could refuse it comes before anything is dropped
        source = Store.of(absolute_path(restore, "restore"))
        settings.check(source.header)
        state.generator_from_json(source.header.state.get("generator"), source.path)
    if path is not None:
        return _open_writer(absolute_path(path), mode == "x", settings, rng, source, None)

    import shutil
    import tempfile

    with explained("create a temporary store"):
        folder = tempfile.mkdtemp(prefix="mmreplay-")
    remove = partial(shutil.rmtree, folder, ignore_errors=True)
    try:
        return _open_writer(folder, True, settings, rng, source, remove)
    except BaseException:
        remove()
        raise


def open_staged(
    path: str, lock: Lock, schema: Any, stack: Any = "auto", sampler: Sampler | None = None
) -> Replay:
    """A new store in a folder that `staged` has locked. It commits only when it is closed."""
    store = Store(path)
    _Settings(None, schemas.declare(schema), stacks.declare(stack), "auto", sampler, 1, None).apply(
        store.header
    )
    writer = Writer(store, Folder(path), lock, None)
    return Replay(Handle(store, writer, state.new_generator(None), sampler))


def _checked_reader(path: str, seed: Any, settings: _Settings) -> Replay:
    replay = open_reader(path, settings.threads, seed, settings.sampler)
    settings.check(replay._handle.store.header)
    if settings.capacity not in (None, replay.capacity):
        raise ArgumentError(
            f"capacity: {path} has {replay.capacity}; a reader cannot make it {settings.capacity}"
        )
    return replay


def _open_writer(
    path: str,
    must_create: bool,
    settings: _Settings,
    rng: Any,
    source: Store | None,
    cleanup: Callable[[], None] | None,
) -> Replay:
    if source is not None and not os.path.lexists(path):
        snapshot.snapshot(source, path)
        source, must_create = None, False
    with claim(path, must_create, source is not None, cleanup is None) as (folder, lock):
        if source is not None and not os.path.samefile(source.path, path):
            snapshot.restore(source, folder)
        store = Store(path, settings.threads)
        if has_store(path):
            store.refresh()
            rng = state.generator_from_json(store.header.state.get("generator"), path)
        settings.apply(store.header)
        writer = Writer(store, folder, lock, settings.commit_every)
        if not store.encoded:
            sampler = samplers.to_json(settings.sampler or samplers.Uniform())
            writer.commit({"generator": state.generator_to_json(rng), "sampler": sampler})
        return Replay(Handle(store, writer, rng, settings.sampler, cleanup))
