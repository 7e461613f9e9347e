"""Finds a layer's experts in any of the layouts that checkpoints have, as views of the files.

E is the number of experts, H the hidden size and I an expert's width.
"""

import dataclasses
import re
from typing import NamedTuple

import numpy as np

from jax_moe_offload.checkpoint.alternating import GATE_UP, AlternatingExperts
from jax_moe_offload.checkpoint.index import Index
from jax_moe_offload.checkpoint.matrices import (
    Headers,
    StoredMatrix,
    block_counts,
    check_as_planned,
    code_names,
    find_scheme,
    fp8_blocks,
    has_matrix,
    scale_name,
)
from jax_moe_offload.checkpoint.quantization import FP8_BLOCK, MXFP4_GROUP
from jax_moe_offload.checkpoint.safetensors import DTYPES, FLOATS, Header
from jax_moe_offload.checkpoint.schemes import Quantization, layer_formats
from jax_moe_offload.checkpoint.stacked import StackedExperts
from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.store import Matrices, Packed
from jax_moe_offload.store.formats import Format, Formats

_SEPARATE = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_ANY_LAYOUT = re.compile(r"\.(experts|moe|switch_mlp)\.")
_KNOWN_LAYOUT = re.compile(r"\.experts\.(\d+\.((gate|up|down)_proj|w[123])\.|(gate_up|up|down)_proj(_bias)?$)")
_ADVICE = "use a checkpoint with separate tensors for each expert"


class ExpertTensors(NamedTuple):
    """One layer's experts in `[out, in]` order, as `ExpertPool.add_layer` takes them."""

    gate: Matrices | None  # [E, I, H]
    up: Matrices  # [E, I, H]
    down: Matrices  # [E, H, I]
    gate_bias: np.ndarray | None = None  # [E, I]
    up_bias: np.ndarray | None = None  # [E, I]
    down_bias: np.ndarray | None = None  # [E, H]


@dataclasses.dataclass(frozen=True)
class ExpertLayouts:
    """Reads the experts of the block whose names start with `block`."""

    index: Index
    quantization: Quantization | None
    block: str
    experts: int
    hidden: int
    width: int
    gated: bool = True

    @property
    def prefix(self) -> str:
        return f"{self.block}.experts."

    def formats(self) -> Formats | None:
        """It fetches no shard, so a quantised layout that cannot be read is refused before the download."""
        return self._formats(self.index.peek_header)

    def read(self) -> ExpertTensors:
        stored = self._formats(self.index.header)
        tensors = self._read()
        check_as_planned(f"{self.block}.experts", self.formats(), stored)
        return tensors

    def _formats(self, headers: Headers) -> Formats | None:
        """The first expert stands for them all."""
        if self.quantization is None:
            return None
        if headers(self.prefix + GATE_UP):
            return self._alternating.formats(headers)
        if stacked := self._stacked(headers):
            headers = stacked.header
        if parts := self._separate_parts(headers):
            formats, plain = [], "bfloat16"
            for part, shape in zip(parts, self._shapes, strict=True):
                name = f"{self.prefix}0.{part}.weight"
                scheme, header = find_scheme(headers, self.quantization, name, shape), headers(name)
                formats.append(scheme.format(name, shape) if scheme else None)
                if header and header.dtype in FLOATS:
                    plain = DTYPES[header.dtype].name
            if not has_matrix(headers, f"{self.prefix}0.{parts[0]}.weight"):  # Without a gate, up stands for it.
                formats[0] = formats[1]
            return layer_formats(formats, plain)
        if fused := headers(f"{self.prefix}gate_up_proj"):
            if fused.dtype in FLOATS:
                return None
            self._check_fused_fp8(headers, fused)
            return layer_formats([Format("fp8")] * 3, "bfloat16")
        if self.quantization.method != "mxfp4":
            self._refuse_unknown_layout()
        return self.quantization.expert_formats(self.block, self.experts, self.hidden, self.width)

    def _read(self) -> ExpertTensors:
        """Names tell the layout. Shapes cannot, since H = I hides a transpose."""
        if self.quantization and self.quantization.method == "mxfp4":
            return self._mxfp4()
        if self.prefix + GATE_UP in self.index:
            return self._alternating_tensors()
        index = self._stacked(self.index.header) or self.index
        if parts := self._separate_parts(index.header):
            gate = self._separate(index, parts[0], self._shapes[0]) if self.gated else None
            up, down = (self._separate(index, *matrix) for matrix in zip(parts[1:], self._shapes[1:], strict=True))
            return ExpertTensors(gate, up, down)
        if not self.gated:
            stacked = zip(("up_proj", "down_proj"), self._shapes[1:], strict=True)
            return ExpertTensors(
                None, *(self.index.view(self.prefix + part, (self.experts, *shape)) for part, shape in stacked)
            )
        if any(f"{self.prefix}{name}_proj_bias" in self.index for name in ("gate_up", "down")):
            return self._transposed()
        if f"{self.prefix}gate_up_proj" in self.index:
            return self._fused()
        telltales = [f"{self.prefix}0.{parts[0]}.weight" for parts in _SEPARATE]
        in_lost_shard = [name for telltale in telltales for name in code_names(telltale) if name in self.index]
        if not in_lost_shard:
            self._refuse_unknown_layout()
        raise self.index.missing(*in_lost_shard, *telltales, f"{self.prefix}gate_up_proj")

    @property
    def _shapes(self) -> list[tuple[int, int]]:
        return [(self.width, self.hidden), (self.width, self.hidden), (self.hidden, self.width)]

    @property
    def _alternating(self) -> AlternatingExperts:
        return AlternatingExperts(self.index, self.prefix, self.experts, self.hidden, self.width)

    def _alternating_tensors(self) -> ExpertTensors:
        if self.quantization is None and self._alternating.formats(self.index.header):
            raise CheckpointError(
                f"{self.prefix}{GATE_UP} is quantised, but nothing says so; add the model's hf_quant_config.json"
            )
        return ExpertTensors(*self._alternating.read())

    def _separate_parts(self, headers: Headers) -> tuple[str, str, str] | None:
        """The names of gate, up and down, if each expert has tensors of its own."""
        for parts in _SEPARATE:
            if any(has_matrix(headers, f"{self.prefix}0.{part}.weight") for part in parts):
                return parts
        return None

    def _stacked(self, headers: Headers) -> StackedExperts | None:
        """If all the experts' integers are packed into one tensor of words."""
        words = headers(f"{self.prefix}gate_up_proj_packed")
        if self.quantization is None or words is None or words.dtype != "I32":
            return None
        return StackedExperts(self.index, headers, self.experts)

    def _refuse_unknown_layout(self) -> None:
        """Experts under other names are no sign of damage."""
        names = [name for name in self.index.peek_names(f"{self.block}.") if _ANY_LAYOUT.search(name)]
        if names and not any(map(_KNOWN_LAYOUT.search, names)):
            raise CheckpointError(f"experts are stored as {min(names):.200}, a layout that is not supported; {_ADVICE}")

    def _check_fused_fp8(self, headers: Headers, fused: Header) -> None:
        assert self.quantization is not None
        name = f"{self.prefix}gate_up_proj"
        if headers(f"{name}_bias") or headers(f"{self.prefix}down_proj_bias"):
            raise CheckpointError(
                f"{name} has gpt-oss's layout, which is supported in no other quantisation;"
                " use its MXFP4 or unquantised checkpoint"
            )
        scales = headers(scale_name(headers, self.quantization, name))
        if fused.dtype != "F8_E4M3" or (
            scales and scales.shape != block_counts(fused.shape) and not self._by_expert(scales)
        ):
            raise CheckpointError(
                f"{name} holds all experts in one tensor, which is supported only for floats, packed integers and FP8"
                f" in blocks of {FP8_BLOCK} x {FP8_BLOCK} or with one scale for each expert; {_ADVICE}"
            )
        if self.width % FP8_BLOCK:
            raise CheckpointError(
                f"{name} has FP8 blocks that span gate and up, as their width {self.width} is not a multiple of"
                f" {FP8_BLOCK}; {_ADVICE}"
            )

    def _separate(self, index: Index | StackedExperts, part: str, shape: tuple[int, int]) -> Matrices:
        quantization = self.quantization
        names = [f"{self.prefix}{expert}.{part}.weight" for expert in range(self.experts)]
        if quantization is None or not (scheme := find_scheme(index.header, quantization, names[0], shape)):
            return [index.view(name, shape) for name in names]
        return _stack([StoredMatrix(index, quantization, index.view, name, shape, scheme).packed() for name in names])

    def _fused(self) -> ExpertTensors:
        """`[E, 2I, H]` with the gate's rows first, and `[E, H, I]`."""
        gate_up = f"{self.prefix}gate_up_proj", (self.experts, 2 * self.width, self.hidden)
        down = f"{self.prefix}down_proj", (self.experts, self.hidden, self.width)
        if not self._fused_is_packed:
            gate, up = np.split(self.index.view(*gate_up), 2, axis=1)
            return ExpertTensors(gate, up, self.index.view(*down))
        codes, scales = (np.split(array, 2, axis=1) for array in self._fp8(*gate_up))
        packed_gate, packed_up = (Packed("fp8", *half) for half in zip(codes, scales, strict=True))
        return ExpertTensors(packed_gate, packed_up, Packed("fp8", *self._fp8(*down)))

    def _transposed(self) -> ExpertTensors:
        """gpt-oss: `[E, H, 2I]` with gate and up in alternate columns, and `[E, I, H]`."""
        gate_up = self.index.view(f"{self.prefix}gate_up_proj", (self.experts, self.hidden, 2 * self.width))
        down = self.index.view(f"{self.prefix}down_proj", (self.experts, self.width, self.hidden))
        gate_up, down = gate_up.swapaxes(1, 2), down.swapaxes(1, 2)
        return ExpertTensors(gate_up[:, 0::2], gate_up[:, 1::2], down, *self._biases())

    def _mxfp4(self) -> ExpertTensors:
        """gpt-oss: `[E, 2I, H]` with gate and up in alternate rows, and `[E, H, I]`, each row in blocks."""
        if self.hidden % MXFP4_GROUP or self.width % MXFP4_GROUP:
            raise CheckpointError(
                f"the config gives MXFP4 experts of {self.hidden} x {self.width}; both must be multiples of"
                f" {MXFP4_GROUP}, so use the config.json that came with these weights"
            )

        def views(name: str, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
            blocks = (self.experts, rows, columns // MXFP4_GROUP)
            codes = self.index.view(f"{self.prefix}{name}_blocks", (*blocks, MXFP4_GROUP // 2), ("U8",))
            scales = self.index.view(f"{self.prefix}{name}_scales", blocks, ("U8",))
            return codes.reshape(self.experts, rows, -1), scales

        codes, scales = views("gate_up_proj", 2 * self.width, self.hidden)
        gate, up = (Packed("mxfp4", codes[:, first::2], scales[:, first::2]) for first in (0, 1))
        return ExpertTensors(gate, up, Packed("mxfp4", *views("down_proj", self.hidden, self.width)), *self._biases())

    def _biases(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        gate_up = self.index.view(f"{self.prefix}gate_up_proj_bias", (self.experts, 2 * self.width))
        down = self.index.view(f"{self.prefix}down_proj_bias", (self.experts, self.hidden))
        return gate_up[:, 0::2], gate_up[:, 1::2], down

    @property
    def _fused_is_packed(self) -> bool:
        header = self.index.header(f"{self.prefix}gate_up_proj")
        return self.quantization is not None and header is not None and header.dtype not in FLOATS

    def _fp8(self, name: str, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        assert self.quantization is not None
        scales_name = scale_name(self.index.header, self.quantization, name)
        if (header := self.index.header(scales_name)) and self._by_expert(header):
            scales = self.index.view(scales_name, header.shape).reshape(-1, 1, 1)
            return self.index.view(name, shape, ("F8_E4M3",)), np.broadcast_to(scales, block_counts(shape), subok=True)
        return fp8_blocks(self.index.view, name, scales_name, shape)

    def _by_expert(self, scales: Header) -> bool:
        """Mistral's files have one scale for all of an expert's blocks."""
        return scales.dtype in FLOATS and scales.shape == (self.experts, 1, 1)[: len(scales.shape) or 1]


def _stack(experts: list[Packed]) -> Packed:
    arrays = {
        field.name: [getattr(expert, field.name) for expert in experts]
        for field in dataclasses.fields(Packed)
        if field.name != "packing" and getattr(experts[0], field.name) is not None
    }
    return Packed(experts[0].packing, **arrays)
