"""`open`: checking the settings, and creating or resuming a store under them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from mmreplay import kernel
from mmreplay import schema as schemas
from mmreplay._util import state
from mmreplay._util.lock import Lock
from mmreplay._util.system import explained
from mmreplay._util.values import absolute_path, one_of, real_number, whole_number
from mmreplay.errors import ArgumentError, CastError, warn
from mmreplay.handle import Handle
from mmreplay.replay import Replay, open_reader
from mmreplay.sampling import samplers
from mmreplay.sampling.samplers import Sampler
from mmreplay.schema import Declared
from mmreplay.storage import snapshot, stacks
from mmreplay.storage.claim import claim, has_store
from mmreplay.storage.folder import Folder
from mmreplay.storage.header import CODECS, Header
from mmreplay.storage.store import Store
from mmreplay.storage.writer import Writer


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
        lock = Lock(absolute_path(path))
        return _open_writer(lock, settings, rng, source, must_create=mode == "x")

    import tempfile

    with explained("create a temporary store"):
        lock = Lock(os.path.realpath(tempfile.mkdtemp(prefix="mmreplay-")))
    try:
        return _open_writer(lock, settings, rng, source, must_create=True, is_temporary=True)
    except BaseException:
        _remove(lock)
        raise


def _remove(lock: Lock) -> None:
    import shutil

    lock.release()
    if not lock.is_inherited:
        shutil.rmtree(lock.folder, ignore_errors=True)


def open_staged(
    stage: Lock, schema: Any, stack: Any = "auto", sampler: Sampler | None = None
) -> Replay:
    """A new store in a stage, whose lock it leaves be. It commits only when it is closed."""
    store = Store(stage.folder)
    _Settings(None, schemas.declare(schema), stacks.declare(stack), "auto", sampler, 1, None).apply(
        store.header
    )
    writer = Writer(store, Folder(stage), None)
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
    lock: Lock,
    settings: _Settings,
    rng: "np.random.Generator",
    source: Store | None,
    *,
    must_create: bool,
    is_temporary: bool = False,
) -> Replay:
    path = lock.folder
    if source is not None:
        _warn_of_dropped_rows(source, settings.capacity)
    is_restored = source is not None
    if source is not None and not os.path.lexists(path):
        snapshot.snapshot(source, path)
        source, must_create = None, False

    def resume(folder: Folder) -> Replay:
        if source is not None and not os.path.samefile(source.path, path):
            snapshot.restore(source, folder)
        store = Store(path, settings.threads)
        generator = rng
        if has_store(path):
            store = Store.of(path, settings.threads)
            generator = state.generator_from_json(store.header.state.get("generator"), path)
        settings.apply(store.header)
        if not is_restored:
            _warn_of_dropped_rows(store, settings.capacity)
        writer = Writer(store, folder, settings.commit_every)
        if not store.encoded:
            sampler = samplers.to_json(settings.sampler or samplers.Uniform())
            writer.commit({"generator": state.generator_to_json(generator), "sampler": sampler})
        release = partial(_remove, lock) if is_temporary else lock.release
        return Replay(Handle(store, writer, generator, settings.sampler, release))

    return claim(
        lock,
        resume,
        must_create=must_create,
        replacing=source is not None,
        durable=not is_temporary,
    )


def _warn_of_dropped_rows(store: Store, capacity: int | None) -> None:
    """This comes before the drop, so nothing is lost where warnings are errors."""
    held = store.log.stop - store.log.start
    if capacity is not None and held > capacity:
        warn(
            f"capacity={capacity} drops the oldest {held - capacity} of the {held} transitions in "
            f"{store.path}. Leave `capacity` out to keep the stored one."
        )
