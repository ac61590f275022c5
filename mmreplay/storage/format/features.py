"""The features that a store may require of a reader, beyond those of format version 1.

To add one, name it in `known`, and have `required` find it in a header that uses it.
"""

from collections.abc import Iterable

from mmreplay.storage.columns import codecs

CODEC_BY_LEAF = "codec-by-leaf"
_CODECS_OF_VERSION_1 = {"auto", "raw", "zstd"}


def known() -> set[str]:
    return {CODEC_BY_LEAF, *of_codecs(codecs.CODECS)}


def of_codecs(names: Iterable[str]) -> set[str]:
    return {f"codec:{name}" for name in set(names) - _CODECS_OF_VERSION_1}


def required(choice: codecs.Choice, codecs_in_use: Iterable[str]) -> list[str]:
    if isinstance(choice, str):
        return sorted(of_codecs([choice, *codecs_in_use]))
    return sorted({CODEC_BY_LEAF} | of_codecs([*choice.values(), *codecs_in_use]))
