"""Finds a layer's experts in any of the layouts that checkpoints have, as views of the files.

E is the number of experts, H the hidden size and I an expert's width.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jax_moe_offload.checkpoint.index import Index
from jax_moe_offload.checkpoint.quantization import (
    FP8_BLOCK,
    FP8_CODES,
    FP8_SCALE_SUFFIX,
    FP8_SCALES,
    fp8_scale_shape,
)
from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.store import Matrices, Packed

_MXFP4_BLOCK = 32


class ExpertTensors(NamedTuple):
    """One layer's experts in `[out, in]` order, as `ExpertPool.add_layer` takes them."""

    gate: Matrices  # [E, I, H]
    up: Matrices  # [E, I, H]
    down: Matrices  # [E, H, I]
    gate_bias: np.ndarray | None = None  # [E, I]
    up_bias: np.ndarray | None = None  # [E, I]
    down_bias: np.ndarray | None = None  # [E, H]


@dataclasses.dataclass(frozen=True)
class ExpertLayouts:
    """Reads the tensors whose names start with `prefix`."""

    index: Index
    packing: str | None
    prefix: str
    experts: int
    hidden: int
    width: int

    def read(self) -> ExpertTensors:
        """Names tell the layout. Shapes cannot, since H = I hides a transpose."""
        layouts: dict[str, Callable[[], ExpertTensors]] = {
            "0.gate_proj.weight": lambda: self._separate("gate_proj", "up_proj", "down_proj"),
            "0.w1.weight": lambda: self._separate("w1", "w3", "w2"),
            "gate_up_proj_bias": self._transposed,
            "down_proj_bias": self._transposed,
            "gate_up_proj": self._fused,
        }
        if self.packing == "mxfp4":
            return self._mxfp4()
        for telltale, layout in layouts.items():
            if self.prefix + telltale in self.index:
                return layout()
        raise self.index.missing(*(self.prefix + name for name in layouts if not name.endswith("_bias")))

    def _separate(self, gate: str, up: str, down: str) -> ExpertTensors:
        """Three tensors for each expert."""

        def part(name: str, *shape: int) -> Matrices:
            names = [f"{self.prefix}{expert}.{name}.weight" for expert in range(self.experts)]
            if self.packing is None:
                return [self.index.view(name, shape) for name in names]
            codes, scales = zip(*(self._fp8(name, shape) for name in names), strict=True)
            return Packed("fp8", codes, scales)

        hidden, width = self.hidden, self.width
        return ExpertTensors(part(gate, width, hidden), part(up, width, hidden), part(down, hidden, width))

    def _fused(self) -> ExpertTensors:
        """`[E, 2I, H]` with the gate's rows first, and `[E, H, I]`."""
        gate_up = f"{self.prefix}gate_up_proj", (self.experts, 2 * self.width, self.hidden)
        down = f"{self.prefix}down_proj", (self.experts, self.hidden, self.width)
        if self.packing is None:
            gate, up = np.split(self.index.view(*gate_up), 2, axis=1)
            return ExpertTensors(gate, up, self.index.view(*down))
        if self.width % FP8_BLOCK:
            raise CheckpointError(
                f"{gate_up[0]} has FP8 blocks that span gate and up, as their width {self.width} is not a multiple of"
                f" {FP8_BLOCK}; use a checkpoint with separate tensors for each expert"
            )
        codes, scales = (np.split(array, 2, axis=1) for array in self._fp8(*gate_up))
        packed_gate, packed_up = (Packed("fp8", *half) for half in zip(codes, scales, strict=True))
        return ExpertTensors(packed_gate, packed_up, Packed("fp8", *self._fp8(*down)))

    def _transposed(self) -> ExpertTensors:
        """gpt-oss: `[E, H, 2I]` with gate and up in alternate columns, and `[E, I, H]`."""
        if self.packing is not None:
            raise CheckpointError(
                f"{self.prefix}gate_up_proj has gpt-oss's layout, which is not supported as {self.packing};"
                " use its MXFP4 or unquantised checkpoint"
            )
        gate_up = self.index.view(f"{self.prefix}gate_up_proj", (self.experts, self.hidden, 2 * self.width))
        down = self.index.view(f"{self.prefix}down_proj", (self.experts, self.width, self.hidden))
        gate_up, down = gate_up.swapaxes(1, 2), down.swapaxes(1, 2)
        return ExpertTensors(gate_up[:, 0::2], gate_up[:, 1::2], down, *self._biases())

    def _mxfp4(self) -> ExpertTensors:
        """gpt-oss: `[E, 2I, H]` with gate and up in alternate rows, and `[E, H, I]`, each row in blocks."""
        if self.hidden % _MXFP4_BLOCK or self.width % _MXFP4_BLOCK:
            raise CheckpointError(
                f"the config gives MXFP4 experts of {self.hidden} x {self.width}; both must be multiples of"
                f" {_MXFP4_BLOCK}, so use the config.json that came with these weights"
            )

        def views(name: str, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
            blocks = (self.experts, rows, columns // _MXFP4_BLOCK)
            codes = self.index.view(f"{self.prefix}{name}_blocks", (*blocks, _MXFP4_BLOCK // 2), ("U8",))
            scales = self.index.view(f"{self.prefix}{name}_scales", blocks, ("U8",))
            return codes.reshape(self.experts, rows, -1), scales

        codes, scales = views("gate_up_proj", 2 * self.width, self.hidden)
        gate, up = (Packed("mxfp4", codes[:, first::2], scales[:, first::2]) for first in (0, 1))
        return ExpertTensors(gate, up, Packed("mxfp4", *views("down_proj", self.hidden, self.width)), *self._biases())

    def _biases(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        gate_up = self.index.view(f"{self.prefix}gate_up_proj_bias", (self.experts, 2 * self.width))
        down = self.index.view(f"{self.prefix}down_proj_bias", (self.experts, self.hidden))
        return gate_up[:, 0::2], gate_up[:, 1::2], down

    def _fp8(self, name: str, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        codes = self.index.view(name, shape, FP8_CODES)
        scales = self.index.view(name + FP8_SCALE_SUFFIX, fp8_scale_shape(shape), FP8_SCALES)
        return codes, scales.astype(np.float32) if scales.itemsize == 1 else scales
