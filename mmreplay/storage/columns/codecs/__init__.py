"""The codecs, and which leaf gets which. docs/new-codec.md says how to add one."""

from collections.abc import Mapping

from mmreplay._util.values import one_of
from mmreplay.errors import ArgumentError
from mmreplay.storage.columns.codecs import zstd
from mmreplay.storage.columns.codecs.codec import Codec
from mmreplay.storage.columns.stacks import full_name

_ALL = [
    Codec("auto", patches=True),
    Codec("raw"),
    zstd.CODEC,
]
CODECS = {codec.name: codec for codec in _ALL}

Choice = str | dict[str, str]  # One codec for all leaves, or one for each of those named.


def declare(codec: object) -> Choice:
    """The `codec` argument of `open`, as the header holds it."""
    if not isinstance(codec, Mapping):
        return usable(codec).name
    if not all(isinstance(name, str) for name in codec):
        raise ArgumentError(f'codec: expected names such as "obs.camera" as keys, got {codec}')
    return {full_name(name): usable(part).name for name, part in codec.items()}


def usable(name: object) -> Codec:
    codec = CODECS[one_of(name, "codec", tuple(CODECS))]
    if codec.check:
        codec.check()
    return codec


def chosen_for(choice: Choice, leaf_name: str) -> str:
    return choice if isinstance(choice, str) else choice.get(leaf_name, "auto")
