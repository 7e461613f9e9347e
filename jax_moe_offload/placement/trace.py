"""Recorded routing, and its file: a NumPy .npz archive."""

import dataclasses
import math
import zipfile

import numpy as np

from jax_moe_offload.checks import check_count
from jax_moe_offload.placement.files import PathLike, open_input, replacing
from jax_moe_offload.placement.profile import MAX_EXPERTS
from jax_moe_offload.placement.usage import Usage
from jax_moe_offload.sizes import format_size

VERSION = 1
MAX_BYTES = 1 << 30  # For the file, and for its arrays once unpacked.
MAX_ID = np.iinfo(np.uint16).max

_REQUIRED = ("experts", "request", "decode", "num_experts")
_OPTIONAL = ("predicted", "version")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """The experts that a model chose for each token of some requests, run one after another.

    Attributes:
        experts: uint16 [tokens, layers, top_k], ids within a layer.
        request: uint16 [tokens], the request that a token belongs to.
        decode: bool [tokens], false for the tokens of a prompt.
        num_experts: the experts in a layer.
        predicted: like `experts`, what each router picks from the previous layer's input, if that was recorded.
    """

    experts: np.ndarray
    request: np.ndarray
    decode: np.ndarray
    num_experts: int
    predicted: np.ndarray | None = None

    def __post_init__(self) -> None:
        shape, count = np.shape(self.experts), check_count("num_experts", self.num_experts, 1, MAX_ID + 1)
        if len(shape) != 3 or 0 in shape or shape[2] > count:
            raise ValueError(f"experts has shape {shape}; give [tokens, layers, top_k], none 0, top_k at most {count}")
        if shape[1] * count > MAX_EXPERTS:
            raise ValueError(f"{shape[1]} layers of {count} experts are above the limit; give {MAX_EXPERTS} at most")
        object.__setattr__(self, "num_experts", count)
        self._narrow("experts", np.uint16, shape, count - 1)
        self._narrow("request", np.uint16, shape[:1], MAX_ID)
        self._narrow("decode", np.bool_, shape[:1], 1)
        if self.predicted is not None:
            self._narrow("predicted", np.uint16, shape, count - 1)

    def _narrow(self, name: str, dtype: type, shape: tuple[int, ...], most: int) -> None:
        array = np.asarray(getattr(self, name))
        if array.shape != shape or array.dtype.kind not in "biu":
            raise ValueError(f"{name} is {array.dtype} {array.shape}; give {np.dtype(dtype)} {shape}")
        for value in (int(array.min()), int(array.max())):
            if not 0 <= value <= most:
                raise ValueError(f"{name} holds {value}; give values from 0 to {most}")
        object.__setattr__(self, name, np.ascontiguousarray(array, dtype))

    @property
    def tokens(self) -> int:
        return self.experts.shape[0]

    @property
    def layers(self) -> int:
        return self.experts.shape[1]

    @property
    def top_k(self) -> int:
        return self.experts.shape[2]

    def __repr__(self) -> str:
        return f"Trace({self.tokens} tokens, {self.layers} layers, {self.top_k} of {self.num_experts} experts)"

    def usage(self, start: int, stop: int) -> Usage:
        """What a pool reports when tokens `start` to `stop` run as one call of each layer, with equal weights."""
        ids = self.experts[start:stop].transpose(1, 0, 2)
        layers = np.arange(self.layers, dtype=np.int32)
        call, token, _ = np.indices(ids.shape, np.int32).reshape(3, -1)
        expert = call * self.num_experts + ids.reshape(-1)
        weight = np.full(ids.size, 1 / self.top_k, np.float32)
        return Usage(layers, np.full_like(layers, ids.shape[1]), call, token, expert, weight)

    def save(self, path: PathLike) -> None:
        """Writes the trace under exactly this name. If that fails, an earlier file at `path` stays whole."""
        arrays = {name: value for name, value in vars(self).items() if value is not None}
        with replacing("trace", path) as file:
            np.savez_compressed(file, version=VERSION, **arrays)

    @classmethod
    def load(cls, path: PathLike) -> "Trace":
        """Reads a trace of at most `MAX_BYTES`. Nothing is ever unpickled."""
        with open_input("trace", path, MAX_BYTES) as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    return _from_archive(archive)
            except ValueError as error:
                raise ValueError(f"cannot use the trace {path}: {error}") from error
            except Exception as error:  # zipfile, its decompressors and NumPy's header parser share no error type.
                raise ValueError(
                    f"the trace {path} is damaged or is not an .npz archive ({error}); record it again"
                ) from error


def _from_archive(archive: zipfile.ZipFile) -> Trace:
    entries = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
    entries = {name: entries[name] for name in _REQUIRED + _OPTIONAL if name in entries}
    size = sum(entry.file_size for entry in entries.values())
    if size > MAX_BYTES:
        raise ValueError(f"it unpacks to {format_size(size)}; split it into traces of {format_size(MAX_BYTES)} at most")
    version = _read_number(archive, entries.pop("version")) if "version" in entries else 1
    if version != VERSION:
        raise ValueError(f"it has version {version} and this release reads {VERSION}; upgrade jax-moe-offload")
    if missing := [name for name in _REQUIRED if name not in entries]:
        raise ValueError(f"it lacks {', '.join(missing)}; a trace holds the arrays {', '.join(_REQUIRED)}")
    num_experts = _read_number(archive, entries.pop("num_experts"))
    return Trace(num_experts=num_experts, **{name: _read_array(archive, entry) for name, entry in entries.items()})


def _read_number(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> int:
    array = _read_array(archive, entry)
    if array.size != 1:
        raise ValueError(f"{entry.filename} has shape {array.shape}; give one number")
    return int(array.item())


def _read_array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray:
    """Checks the header first, since NumPy allocates whatever a header claims."""
    npy = np.lib.format
    with archive.open(entry) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.kind not in "biu":
            raise ValueError(f"{entry.filename} holds {dtype} values; give integers")
        if math.prod(shape) * dtype.itemsize != entry.file_size - file.tell():
            raise ValueError(f"{entry.filename} does not hold the {shape} values that it declares; record it again")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)
