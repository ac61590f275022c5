"""index.json: all that a commit consists of. docs/format.md gives its meaning."""

import errno
import json
import os
import re
from dataclasses import dataclass, field
from typing import Any

from mmreplay import kernel
from mmreplay import schema as schemas
from mmreplay._util.system import explained
from mmreplay._util.values import MAX_ID
from mmreplay.errors import DamageError, Error, FormatError, NotFoundError
from mmreplay.schema import Declared, Leaf, Stack
from mmreplay.storage import stacks
from mmreplay.storage.columns import ENTRY_BYTES, LINK_FILE, Columns

HEADER_NAME = "index.json"
DRAFT_NAME = "index.json.tmp"
FORMAT, VERSION = "mmreplay", 1
CODECS = ("auto", "raw", "zstd")
MAX_HEADER_BYTES = 64 << 20
STREAMS_JOURNAL, TAIL_BYTES = "streams", 16
SET_NAME = r"[0-9]{12,19}-[0-9a-f]{16}"

PREFIX = b'{"checksum":"%08x",'
PREFIX_BYTES = len(PREFIX % 0)
_UINT32 = 2**32 - 1


@dataclass(frozen=True)
class Framing:
    """How one segment keeps one screen."""

    stack: Stack
    pitch: int
    pixel: int
    codec: str


@dataclass(frozen=True)
class SetInfo:
    """The committed state of a file set: a segment, or a piece of a journal."""

    name: str
    salt: int
    sizes: list[int]
    sums: list[int]  # of each file's last, partial block
    sealed: bool  # never to be appended to again, and so safe to share
    first: int = 0
    rows: int = 0
    framings: tuple[Framing, ...] = ()


def new_lineage() -> str:
    return os.urandom(8).hex()


@dataclass
class Header:
    lineage: str = field(default_factory=new_lineage)
    capacity: int | None = None
    codec: str = "auto"
    stack: Any = "auto"
    declared: Declared = field(default_factory=dict)
    columns: Columns = field(default_factory=lambda: Columns(None, []))
    start: int = 0
    added: int = 0
    streams: int = 0
    segments: list[SetInfo] = field(default_factory=list)
    journals: dict[str, list[SetInfo]] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)  # JSON that storage does not look into

    def encode(self) -> bytes:
        schema = self.columns.schema
        document = {
            "format": FORMAT,
            "version": VERSION,
            "lineage": self.lineage,
            "capacity": self.capacity,
            "start": self.start,
            "added": self.added,
            "streams": self.streams,
            "codec": self.codec,
            "stack": self.stack,
            "declared": schemas.to_json(self.declared),
            "schema": schema and schemas.to_json(schema),
            "screens": [leaf.name for leaf in self.columns.screens],
            "state": self.state,
            "segments": [_set_json(info) | _segment_json(info) for info in self.segments],
            "journals": {k: [_set_json(i) for i in infos] for k, infos in self.journals.items()},
        }
        body = json.dumps(document, separators=(",", ":")).encode()[1:] + b"\n"
        return PREFIX % kernel.crc32c(body) + body


def _set_json(info: SetInfo) -> dict[str, Any]:
    return {key: getattr(info, key) for key in ("name", "salt", "sizes", "sums", "sealed")}


def _segment_json(info: SetInfo) -> dict[str, Any]:
    framings = [
        vars(f.stack) | {"pitch": f.pitch, "pixel": f.pixel, "codec": f.codec}
        for f in info.framings
    ]
    return {"first": info.first, "rows": info.rows, "framings": framings}


def read_bytes(folder: str) -> bytes:
    path = os.path.join(folder, HEADER_NAME)
    with explained(f"read {path}"):
        try:
            with open(path, "rb") as file:
                size = min(os.fstat(file.fileno()).st_size, MAX_HEADER_BYTES)
                return os.pread(file.fileno(), size, 0)  # A forked child would share an offset.
        except (FileNotFoundError, NotADirectoryError):
            why = f"it has no {HEADER_NAME}" if os.path.isdir(folder) else "it is not a folder"
            why = why if os.path.exists(folder) else "it does not exist"
            raise NotFoundError(errno.ENOENT, f"there is no store at {folder}: {why}") from None


def decode(data: bytes, folder: str) -> Header:
    path = os.path.join(folder, HEADER_NAME)
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DamageError(f"{path} is damaged: it is not valid JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise FormatError(f"{folder} is not an mmreplay store: {HEADER_NAME} is of another kind")
    if document.get("version") != VERSION:
        raise FormatError(
            f"{path} has format version {document.get('version')!r:.20}, and this release reads "
            f"version {VERSION}. Upgrade mmreplay."
        )
    if data[:PREFIX_BYTES] != PREFIX % kernel.crc32c(data[PREFIX_BYTES:]):
        raise DamageError(f"{path} is damaged or was edited: it fails its checksum")
    try:
        return _parse(document)
    except (Error, LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise DamageError(f"{path} contradicts the format: {error!r:.200}") from None


def _parse(document: dict[str, Any]) -> Header:
    schema = document["schema"] and schemas.schema_from_json(document["schema"])
    columns = Columns(schema or None, _typed(document["screens"], list))
    capacity = document["capacity"]
    header = Header(
        lineage=_typed(document["lineage"], str),
        capacity=None if capacity is None else _integer(capacity, 1, MAX_ID),
        codec=CODECS[CODECS.index(document["codec"])],
        stack=_stack(document["stack"]),
        declared=schemas.declared_from_json(document["declared"]),
        columns=columns,
        start=_integer(document["start"], 0, MAX_ID),
        added=_integer(document["added"], document["start"], MAX_ID),
        streams=_integer(document["streams"], 0, kernel.MAX_STREAMS),
        segments=[_segment(node, columns) for node in _typed(document["segments"], list)],
        journals={
            name: [_file_set(node, 1) for node in _typed(nodes, list)]
            for name, nodes in document["journals"].items()
        },
        state=_typed(document["state"], dict),
    )
    reached = header.segments[0].first if header.segments else header.added
    _integer(reached, 0, header.start)
    for info in header.segments:
        reached = _integer(info.first, reached, reached) + info.rows
    _integer(reached, header.added, header.added)
    if header.segments and not schema:
        raise ValueError("segments without a schema")
    tails = header.journals.get(STREAMS_JOURNAL, [])
    if header.streams and (not tails or tails[-1].sizes[0] < header.streams * TAIL_BYTES):
        raise ValueError("the streams journal is too short")
    names = [i.name for infos in (header.segments, *header.journals.values()) for i in infos]
    if len(set(names)) < len(names):
        raise ValueError("a name is used twice")
    return header


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, got {value!r}")
    return value


def _integer(value: Any, low: int, high: int) -> int:
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"expected {low} to {high}, got {value!r}")
    return value


def _stack(node: Any) -> Any:
    def read(part: Any) -> Any:
        return Stack(*part) if isinstance(part, list) else part

    nested = isinstance(node, dict)
    return stacks.declare({k: read(part) for k, part in node.items()} if nested else read(node))


def _file_set(node: dict[str, Any], files: int, **segment: Any) -> SetInfo:
    if not re.fullmatch(SET_NAME, node["name"]):
        raise ValueError(f"bad name {node['name']!r}")
    if not len(_typed(node["sizes"], list)) == len(_typed(node["sums"], list)) == files:
        raise ValueError(f"expected {files} files in {node['name']}")
    return SetInfo(
        node["name"],
        _integer(node["salt"], 0, _UINT32),
        [_integer(size, 0, 2**48) for size in node["sizes"]],
        [_integer(crc, 0, _UINT32) for crc in node["sums"]],
        _typed(node["sealed"], bool),
        **segment,
    )


def _segment(node: dict[str, Any], columns: Columns) -> SetInfo:
    info = _file_set(
        node,
        len(columns.suffixes),
        first=_integer(node["first"], 0, MAX_ID),
        rows=_integer(node["rows"], 1, MAX_ID),
        framings=tuple(
            _framing(*pair) for pair in zip(node["framings"], columns.screens, strict=True)
        ),
    )
    for index, (size, width) in enumerate(zip(info.sizes, columns.row_bytes, strict=True)):
        if index == LINK_FILE and not size:
            continue
        if size > _UINT32 if width is None else size != info.rows * width:
            raise ValueError(f"a file of {info.name} cannot have {size} bytes")
    if any(info.sizes[columns.table_file(i)] % ENTRY_BYTES for i in range(len(columns.screens))):
        raise ValueError(f"a frame table of {info.name} has a partial entry")
    return info


def _framing(node: dict[str, Any], leaf: Leaf) -> Framing:
    stack = Stack(
        _integer(node["depth"], 1, kernel.MAX_DEPTH), _integer(node["axis"], 0, len(leaf.shape) - 1)
    )
    pitch = _integer(node["pitch"], 0, leaf.size // stack.depth)
    if not leaf.size or leaf.shape[stack.axis] % stack.depth or 0 < pitch < stacks.MIN_PITCH:
        raise ValueError(f"{leaf.name} cannot be framed as {node}")
    return Framing(
        stack,
        pitch,
        _integer(node["pixel"], 1, stacks.MAX_PIXEL),
        CODECS[CODECS.index(node["codec"])],
    )
