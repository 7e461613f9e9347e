"""One GGUF file's checked header: its metadata, and where its tensors are.

The `gguf` package's reader takes 20 s for a vocabulary of 150,000 tokens, believes any count, and needs the whole file.
"""

import itertools
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jax_moe_offload.checkpoint.folder import damaged
from jax_moe_offload.checkpoint.gguf.tensor_types import SUPPORTED, TensorType, type_of, unsupported_name
from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.sizes import format_size

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 64 * 2**20
MAX_ENTRIES = 2**16  # of keys, and of tensors
MAX_ITEMS = 2**22  # of all arrays together

ReadBytes = Callable[[int, int], bytes]  # (begin, end)

_FIRST_READ_BYTES = 2**18
_MAX_DIMENSIONS = 4
_USUAL_ALIGNMENT = 32
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", _FLOAT32: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")


class Tensor(NamedTuple):
    type: TensorType
    shape: tuple[int, ...]  # in NumPy's order, which is the reverse of the file's
    begin: int  # from the start of the file

    @property
    def end(self) -> int:
        return self.begin + self.type.nbytes(self.shape)


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


class _Entry(NamedTuple):
    shape: tuple[int, ...]
    type: int
    offset: int  # from the start of the data


def is_gguf(path: Path) -> bool:
    """By its first bytes, since a cache may name a file by its hash."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def read_header(read: ReadBytes, size: int, origin: str) -> Header:
    """Of a file of `size` bytes. A tensor of a type that the library does not run is refused."""
    cursor = _Cursor(read, size, origin)
    _check_version(cursor)
    tensor_count, key_count = cursor.count("tensors", MAX_ENTRIES), cursor.count("keys", MAX_ENTRIES)
    metadata = _read_named(cursor, key_count, lambda: cursor.value(cursor.number("I")))
    entries = _read_named(cursor, tensor_count, lambda: _read_entry(cursor))
    _check_types(entries, origin)

    alignment = metadata.get("general.alignment", _USUAL_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise damaged(origin, f"its general.alignment={alignment!r:.40} is not a power of two")
    data_begin = cursor.position + -cursor.position % alignment
    tensors = {}
    for name, (shape, number, offset) in entries.items():
        kind = type_of(name, number)
        assert kind is not None
        if 0 in shape or shape[-1] % kind.block:
            raise damaged(origin, f"{name:.100} has shape {list(shape)}, which is not whole blocks of {kind.name}")
        if offset % alignment:
            raise damaged(origin, f"{name:.100} starts at {offset}, which is not a multiple of {alignment}")
        tensors[name] = Tensor(kind, shape, data_begin + offset)
    _check_extents(tensors, size, alignment, origin)
    return Header(metadata, tensors)


class _Cursor:
    """Reads ahead in ever larger pieces, since a header does not say how long it is and a read may be a request."""

    def __init__(self, read: ReadBytes, size: int, origin: str) -> None:
        self.origin, self.position = origin, 0
        self._read, self._size = read, size
        self._bytes = b""
        self._items_left = MAX_ITEMS

    def take(self, count: int) -> bytes:
        begin, self.position = self.position, self.position + count
        self._reach(self.position)
        return self._bytes[begin : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, what: str, most: int) -> int:
        if (count := self.number("Q")) > most:
            raise damaged(self.origin, f"its header claims {count:,} {what}, and the limit is {most:,}")
        return count

    def string(self) -> str:
        """llama.cpp cuts some descriptions short, even inside a character."""
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind == _ARRAY:
            return self._array(self.number("I"))
        value = self.number(self._code(kind))
        # The shortest decimal that rounds to it is what the config had: 1e-06, and not 9.999999974752427e-07.
        return float(str(np.float32(value))) if kind == _FLOAT32 else value

    def _array(self, kind: int) -> list[Any]:
        count = self.count("more items of arrays", self._items_left)
        self._items_left -= count
        if kind == _STRING:
            return self._strings(count)
        dtype = np.dtype(f"<{self._code(kind)}")
        return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()

    def _strings(self, count: int) -> list[str]:
        """A vocabulary and its merges are half a million strings, so this loop calls no method of the cursor's."""
        strings, data, end = [], self._bytes, self.position
        unpack, length_bytes = _LENGTH.unpack_from, _LENGTH.size
        try:
            for _ in range(count):
                begin = end + length_bytes
                if begin > len(data):
                    data = self._reach(begin)
                end = begin + unpack(data, end)[0]
                if end > len(data):
                    data = self._reach(end)
                strings.append(data[begin:end].decode())
        except UnicodeDecodeError as error:
            raise damaged(self.origin, f"its string {error.object!r:.40} is not UTF-8") from error
        self.position = end
        return strings

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise damaged(self.origin, f"its metadata has a value of type {kind}, which is no number or string")
        return _NUMBERS[kind]

    def _reach(self, end: int) -> bytes:
        held = len(self._bytes)
        if end <= held:
            return self._bytes
        if end > self._size:
            raise damaged(self.origin, f"it is truncated inside its header, at {self._size} bytes")
        if end > MAX_HEADER_BYTES:
            limit = format_size(MAX_HEADER_BYTES)
            raise damaged(self.origin, f"its header claims {end} bytes or more, and the limit is {limit}")
        ahead = min(max(end, 4 * held, _FIRST_READ_BYTES), self._size, MAX_HEADER_BYTES)
        self._bytes += self._read(held, ahead)
        if len(self._bytes) != ahead:
            raise damaged(self.origin, f"reading its first {ahead} bytes gave {len(self._bytes)}")
        return self._bytes


def _check_version(cursor: _Cursor) -> None:
    if (magic := cursor.take(4)) != MAGIC:
        raise damaged(cursor.origin, f"it starts with {magic!r}, and a GGUF starts with {MAGIC!r}")
    if (version := cursor.number("I")) not in (2, 3):
        found = "is big-endian" if version in (2 << 24, 3 << 24) else f"has version {version} of GGUF"
        raise CheckpointError(f"{cursor.origin} {found}; use a little-endian file of version 2 or 3")


def _read_named(cursor: _Cursor, count: int, read_value: Callable[[], Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for _ in range(count):
        if (name := cursor.string()) in values:
            raise damaged(cursor.origin, f"it has {name!r:.100} twice")
        values[name] = read_value()
    return values


def _read_entry(cursor: _Cursor) -> _Entry:
    if not 1 <= (dimensions := cursor.number("I")) <= _MAX_DIMENSIONS:
        raise damaged(cursor.origin, f"it has a tensor of {dimensions} dimensions")
    sizes = [cursor.number("Q") for _ in range(dimensions)]
    return _Entry(tuple(reversed(sizes)), cursor.number("I"), cursor.number("Q"))


def _check_types(entries: dict[str, _Entry], origin: str) -> None:
    if refused := {name: entry.type for name, entry in entries.items() if not type_of(name, entry.type)}:
        found = " and ".join(map(unsupported_name, dict.fromkeys(refused.values())))
        raise CheckpointError(
            f"{origin} has tensors of type {found:.200}, such as {next(iter(refused)):.100}, which this library does"
            f" not run; use a file that has only {', '.join(kind.name for kind in SUPPORTED.values())}"
        )


def _check_extents(tensors: dict[str, Tensor], size: int, alignment: int, origin: str) -> None:
    """llama.cpp allows only padding between tensors, so a gap tells of a wrong type or shape."""
    in_order = sorted(tensors, key=lambda name: tensors[name].begin)
    for first, second in itertools.pairwise(in_order):
        if not 0 <= (gap := tensors[second].begin - tensors[first].end) < alignment:
            fault = "overlap" if gap < 0 else f"are {gap} bytes apart"
            raise damaged(origin, f"{first:.100} and {second:.100} {fault}")
    if in_order and (end := tensors[in_order[-1]].end) > size:
        raise damaged(origin, f"it is truncated, with {size} of its {end} bytes")
