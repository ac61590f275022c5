"""The features that a store may require of a reader, beyond those of format version 1.

To add one, name it in `known`, and have `required` find it in a header that uses it.
"""

from collections.abc import Iterable

from mmreplay.storage.columns import codecs

CODEC_BY_LEAF = "codec-by-leaf"
MANY_STREAMS = "many-streams"
SHARED_OBS = "shared-obs"
STREAMS_OF_VERSION_1 = 4096
_CODECS_OF_VERSION_1 = {"auto", "raw", "zstd"}


def known() -> set[str]:
    return {CODEC_BY_LEAF, MANY_STREAMS, SHARED_OBS, *of_codecs(codecs.CODECS)}


def of_codecs(names: Iterable[str]) -> set[str]:
    return {f"codec:{name}" for name in set(names) - _CODECS_OF_VERSION_1}


def required(
    choice: codecs.Choice, codecs_in_use: Iterable[str], streams: int, *, shares_obs: bool
) -> list[str]:
    chosen = [choice] if isinstance(choice, str) else choice.values()
    is_used = {
        CODEC_BY_LEAF: not isinstance(choice, str),
        MANY_STREAMS: streams > STREAMS_OF_VERSION_1,
        SHARED_OBS: shares_obs,
    }
    return sorted(
        {name for name in is_used if is_used[name]} | of_codecs([*chosen, *codecs_in_use])
    )
