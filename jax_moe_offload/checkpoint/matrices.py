"""One quantised matrix in safetensors: its scheme from its tensors' headers, and its arrays as a `Packed`.

A config's lists of modules are often incomplete, so the headers decide. The config settles what they cannot show.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from jax_moe_offload.checkpoint.quantization import FP8_BLOCK, MXFP4_GROUP, NVFP4_GROUP
from jax_moe_offload.checkpoint.safetensors import DTYPES, FLOATS, Header
from jax_moe_offload.checkpoint.schemes import Quantization, Scheme
from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.store import Packed
from jax_moe_offload.store.formats import GROUPS

Headers = Callable[[str], Header | None]  # by a tensor's name
Fetch = Callable[[str, tuple[int, ...], Sequence[str]], np.ndarray]  # `Index.view` or `Index.read`

_WORD_BITS = 32
_BYTES = "U8", "I8"  # DeepSeek's pairs of FP4 codes are signed bytes.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # which nibble of a word holds each of its eight rows
_SCALE_DTYPES = {DTYPES[stored].name: stored for stored in FLOATS}


class Tensors(Protocol):
    """What a matrix needs of an `Index`."""

    def __contains__(self, name: str) -> bool: ...

    def header(self, name: str) -> Header | None: ...

    def read(self, name: str, shape: tuple[int, ...], dtypes: Sequence[str]) -> np.ndarray: ...


def has_matrix(headers: Headers, name: str) -> bool:
    return any(map(headers, code_names(name)))


def find_scheme(headers: Headers, quantization: Quantization, name: str, shape: tuple[int, int]) -> Scheme | None:
    """None for floats. Where a tensor is missing the config answers, and reading the matrix names that tensor."""
    words, packed, in_place = map(headers, code_names(name))
    codes = words or packed or in_place
    if codes and codes.dtype not in ("I32", "U8", "I8", "F8_E4M3"):
        return None
    declared = quantization.scheme(name)
    scales = headers(_sibling(name, "scales") if words else scale_name(headers, quantization, name))
    if codes is None or scales is None:
        return declared
    rows, columns = shape

    def grouped(packing: str, axis: int = 1, zeros: bool = False) -> Scheme:
        groups = scales.shape[axis] if len(scales.shape) == 2 else 1
        # Only one power of two gives this many groups, even if the last is ragged.
        group = max(GROUPS[0], 1 << (math.ceil(columns / groups) - 1).bit_length()) if groups > 1 else 0
        return Scheme(packing, group, DTYPES[scales.dtype].name if scales.dtype in FLOATS else "float32", zeros)

    if codes.dtype == "I32":
        bits = 8 if math.prod(codes.shape) * _WORD_BITS >= 8 * rows * columns else 4
        if not words:
            zeros = headers(f"{name}_zero_point") is not None or (declared is not None and declared.zeros)
            return grouped(f"uint{bits}", zeros=zeros)
        if quantization.method not in ("awq", "gptq"):
            raise CheckpointError(
                f"{_sibling(name, 'qweight')} is packed by AWQ or GPTQ, but the config says {quantization.method};"
                " use the config.json that came with these weights"
            )
        packing = "awq4" if quantization.method == "awq" else f"gptq{bits}"
        return grouped(packing, axis=0, zeros=declared is None or declared.zeros)
    if codes.dtype in _BYTES and scales.dtype == "F8_E8M0":
        return Scheme("mxfp4")
    if codes.dtype == "U8":
        return Scheme("mxfp4" if scales.dtype == "U8" else "nvfp4")
    if codes.dtype == "I8":
        return grouped("int8_groups")
    if declared == Scheme("fp8") and headers(f"{name}_scale_inv"):
        return declared
    by_blocks = scales.shape == block_counts(shape) and (math.prod(scales.shape) > 1 or declared == Scheme("fp8"))
    return Scheme("fp8") if by_blocks else grouped("fp8_groups")


def check_as_planned(name: str, planned: object, stored: object) -> None:
    """The formats differ only if the config had to stand in for the headers, and was wrong."""
    if planned != stored:
        raise CheckpointError(
            f"{name} is not in the format that the config declares, which the model was sized by while the shards'"
            " headers were out of reach; open the checkpoint and load again"
        )


@dataclasses.dataclass(frozen=True)
class StoredMatrix:
    """The tensors of the matrix `name`. Codes and scales come from `fetch`; what must be converted is read at once."""

    index: Tensors
    quantization: Quantization
    fetch: Fetch
    name: str
    shape: tuple[int, int]
    scheme: Scheme

    def packed(self) -> Packed:
        """Raises unless every tensor has the shape and the dtype that the scheme implies."""
        self._check_inputs()
        packing = self.scheme.packing
        if packing == "fp8":
            return Packed(packing, *fp8_blocks(self.fetch, self.name, self._scale_name, self.shape))
        if packing in ("nvfp4", "mxfp4"):
            return self._fp4()
        if packing in ("awq4", "gptq4", "gptq8"):
            return self._transposed_words()
        if packing in ("uint4", "uint8"):
            return self._words()
        codes = self.fetch(self.name, self.shape, ("I8" if packing == "int8_groups" else "F8_E4M3",))
        return Packed(packing, codes, self._scales())

    def _fp4(self) -> Packed:
        """ModelOpt keeps the codes in place and multiplies by its global scale. compressed-tensors divides."""
        rows, columns = self.shape
        is_modelopt = self.name in self.index or (
            self.quantization.method == "modelopt" and f"{self.name}_packed" not in self.index
        )
        codes = self.fetch(self.name if is_modelopt else f"{self.name}_packed", (rows, columns // 2), _BYTES)
        codes = codes.view(np.uint8)
        if self.scheme.packing == "mxfp4":
            scales = self.fetch(self._scale_name, (rows, columns // MXFP4_GROUP), ("U8", "F8_E8M0"))
            return Packed("mxfp4", codes, scales.view(np.uint8))
        scales = self.fetch(f"{self.name}_scale", (rows, columns // NVFP4_GROUP), ("F8_E4M3",))
        if is_modelopt:
            factors = self._scalar(self.fetch, f"{self.name}_scale_2", FLOATS)
        else:
            factors = 1 / self._scalar(self.index.read, f"{self.name}_global_scale", FLOATS).astype(np.float32)
        return Packed("nvfp4", codes, scales, factors=factors)

    def _words(self) -> Packed:
        """compressed-tensors: a word holds neighbours in a row, but the zero points of neighbouring rows."""
        rows, columns = self.shape
        words = self.fetch(f"{self.name}_packed", (rows, self._word_count(columns)), ("I32",))
        codes, scales = words.view(np.uint8)[:, : math.ceil(columns * self._bits / 8)], self._scales()
        if not self.scheme.zeros:
            return Packed(self.scheme.packing, codes, scales)
        name = f"{self.name}_zero_point"
        if (header := self.index.header(name)) and header.dtype == "I8":  # In early releases, or for a whole tensor.
            zeros = self._by_group(self.index.read, name, ("I8",)).view(np.uint8) + np.uint8(2 ** (self._bits - 1))
        else:
            zeros = self._unpack(self.index.read(name, (self._word_count(rows), self._groups), ("I32",)).T).T[:rows]
        return Packed(self.scheme.packing, codes, scales, self._regrouped(zeros))

    def _transposed_words(self) -> Packed:
        """AWQ and GPTQ keep every tensor in `[in, out]` order. A word of zero points holds neighbouring rows'."""
        (rows, columns), is_awq = self.shape, self.scheme.packing == "awq4"
        shape = (columns, self._word_count(rows)) if is_awq else (self._word_count(columns), rows)
        codes = self.fetch(_sibling(self.name, "qweight"), shape, ("I32",)).view(np.uint8)
        scales = self.fetch(_sibling(self.name, "scales"), (self._groups, rows), self._scale_dtypes).T

        name = _sibling(self.name, "qzeros")
        words = self.index.read(name, (self._groups, self._word_count(rows)), ("I32",))
        offset = self.quantization.zero_offset
        if self.quantization.zeros_carry:
            in_every_field = offset * (2**_WORD_BITS - 1) // (2**self._bits - 1)
            words, offset = words.view(np.uint32) + np.uint32(in_every_field), 0
        zeros = self._unpack(words)
        if is_awq:
            zeros = zeros.reshape(self._groups, -1, len(_AWQ_PLACES))[..., _AWQ_PLACES].reshape(zeros.shape)
        zeros = (zeros.T[:rows] + np.uint8(offset)) & np.uint8(2**self._bits - 1)
        if self.scheme.zeros:
            return Packed(self.scheme.packing, codes, self._regrouped(scales), self._regrouped(zeros))
        if (zeros != 2 ** (self._bits - 1)).any():
            raise CheckpointError(
                f"{name} has zero points other than {2 ** (self._bits - 1)}, but the config says sym=true;"
                " check its sym and its checkpoint_format"
            )
        return Packed(self.scheme.packing, codes, self._regrouped(scales))

    def _check_inputs(self) -> None:
        """Refuses tensors that say that the matrix's inputs must be scaled or reordered, whatever the config says."""
        if (name := _sibling(self.name, "pre_quant_scale")) in self.index:
            raise CheckpointError(f"{name} scales a layer's inputs, which is not supported; use another checkpoint")
        columns = self.shape[1]
        for name in (_sibling(self.name, "g_idx"), f"{self.name}_g_idx"):
            if name in self.index:
                groups = self.index.read(name, (columns,), ("I32",))
                if not np.array_equal(groups, np.arange(columns) // (self.scheme.group or columns)):
                    raise CheckpointError(
                        f"{name} has groups of scattered columns, which are not supported;"
                        " use a checkpoint that was quantised without desc_act or actorder"
                    )

    def _scales(self) -> np.ndarray:
        return self._regrouped(self._by_group(self.fetch, self._scale_name, self._scale_dtypes))

    def _by_group(self, fetch: Fetch, name: str, dtypes: Sequence[str]) -> np.ndarray:
        """`[rows, groups]`, though a file may have one value for the matrix, or a vector of one for each row."""
        shape, header = (self.shape[0], self._groups), self.index.header(name)
        if header and self._groups == 1 and header.shape in ((), (1,), (1, 1), shape[:1]):
            return np.broadcast_to(fetch(name, header.shape, dtypes).reshape(-1, 1), shape, subok=True)
        return fetch(name, shape, dtypes)

    def _scalar(self, fetch: Fetch, name: str, dtypes: Sequence[str]) -> np.ndarray:
        header = self.index.header(name)
        return fetch(name, header.shape if header and math.prod(header.shape) == 1 else (), dtypes).reshape(1, 1)

    def _regrouped(self, values: np.ndarray) -> np.ndarray:
        """Repeats each group's value for the shorter groups that `Scheme.format` may have cut it into."""
        group = self.scheme.format(self.name, self.shape).group
        if self._groups == 1 or group == self.scheme.group:
            return values
        return np.asarray(values).repeat(self.scheme.group // group, axis=1)[:, : self.shape[1] // group]

    def _unpack(self, words: np.ndarray) -> np.ndarray:
        """A byte for each field of each row's words, the lowest first."""
        fields = np.ascontiguousarray(words).view(np.uint8)
        return fields if self._bits == 8 else np.stack([fields & 15, fields >> 4], axis=-1).reshape(len(words), -1)

    def _word_count(self, fields: int) -> int:
        return math.ceil(fields * self._bits / _WORD_BITS)

    @property
    def _bits(self) -> int:
        return 4 if self.scheme.packing.endswith("4") else 8

    @property
    def _groups(self) -> int:
        return math.ceil(self.shape[1] / self.scheme.group) if self.scheme.group else 1

    @property
    def _scale_name(self) -> str:
        return scale_name(self.index.header, self.quantization, self.name)

    @property
    def _scale_dtypes(self) -> tuple[str]:
        return (_SCALE_DTYPES[self.scheme.scale_dtype],)


def fp8_blocks(fetch: Fetch, name: str, scales_name: str, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The codes and the scales of a matrix, or of a stack of them."""
    codes = fetch(name, shape, ("F8_E4M3",))
    scales = fetch(scales_name, block_counts(shape), (*FLOATS, "F8_E8M0"))
    return codes, scales.astype(np.float32) if scales.itemsize == 1 else scales


def block_counts(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A scale for each block of the last two axes. The blocks at the edges may be ragged."""
    return (*shape[:-2], *(math.ceil(size / FP8_BLOCK) for size in shape[-2:]))


def code_names(name: str) -> tuple[str, str, str]:
    """Where a matrix's codes may be: as AWQ and GPTQ have them, as compressed-tensors does, or in its own place."""
    return _sibling(name, "qweight"), f"{name}_packed", name


def scale_name(headers: Headers, quantization: Quantization, name: str) -> str:
    """Despite their names, codes are multiplied by both. If neither is there, it is the method's usual one."""
    names = [f"{name}_scale_inv", f"{name}_scale"]
    return next(filter(headers, names), names[0] if quantization.method == "fp8" else names[1])


def _sibling(name: str, tensor: str) -> str:
    return f"{name.removesuffix('.weight')}.{tensor}"
