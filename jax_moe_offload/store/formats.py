"""The formats in which packed weights are given, and the sizes of their arrays."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from jax_moe_offload.native import core

NAMED = {packing.name: packing for packing in core.packings()}  # the table of ffi/formats/packings.h
FLOATS = ("float32", "bfloat16", "float16")
GROUPS = (16, 32, 64, 128, 256)
PACKINGS = tuple(name for name in NAMED if name not in FLOATS)
BLOCKED = tuple(name for name in PACKINGS if NAMED[name].is_blocked)  # GGUF's: each block has its scales inside.
GROUPED = tuple(name for name in PACKINGS if NAMED[name].is_grouped)  # The scales tell the group.
WITH_ZEROS = ("uint4", "uint8", "gptq4", "gptq8", "awq4")


class Shapes(NamedTuple):
    """The shapes of one matrix's arrays. That of the codes counts bytes."""

    codes: tuple[int, int]
    scales: tuple[int, int] | None


@dataclasses.dataclass(frozen=True)
class Format:
    """How one matrix is stored: one of `PACKINGS`, or of `FLOATS`. The other fields are for those in `GROUPED`.

    Attributes:
        group: the columns that share a scale. A scale for a whole row or tensor counts as 256.
        scale_dtype: one of `FLOATS`.
        zeros: whether each group has a zero point. Otherwise an unsigned code is measured from its middle, 8 or 128.
    """

    packing: str
    group: int = 0
    scale_dtype: str = ""
    zeros: bool = False

    def __post_init__(self) -> None:
        if self.packing not in FLOATS:
            check_packing(self.packing)
        if self.packing not in GROUPED:
            if self.group or self.scale_dtype or self.zeros:
                raise ValueError(f"{self.packing} fixes its own groups and scales; leave them out")
        elif self.group not in GROUPS or self.scale_dtype not in FLOATS:
            raise ValueError(
                f"{self.packing} with a scale in {self.scale_dtype or 'no dtype'} for each {self.group} columns is not"
                f" supported; it takes groups of {list(GROUPS)} or whole rows, and scales in one of {list(FLOATS)}"
            )
        elif self.group == 16 and "8" in self.packing:
            raise ValueError(f"{self.packing} in groups of 16 is not supported; 8-bit codes need groups of 32 or more")
        elif self.zeros and self.packing not in WITH_ZEROS:
            raise ValueError(f"{self.packing} has no zero points; leave them out")

    def __str__(self) -> str:
        return self.packing

    @property
    def is_packed(self) -> bool:
        return self.packing not in FLOATS

    @property
    def is_integer(self) -> bool:
        """Whether its codes can meet activations in int8."""
        return self.is_packed and not self.packing.startswith("fp8")

    @functools.cached_property
    def native(self) -> core.Packing:
        return core.Packing(self.packing, self.group, core.DType[self.scale_dtype or "float32"], self.zeros)

    def shapes(self, rows: int, columns: int) -> Shapes:
        """Raises if the format's blocks or words do not divide the matrix."""
        packing = self.native
        for size, step, what in (columns, packing.column_step, "columns"), (rows, packing.row_step, "rows"):
            if size % step:
                raise ValueError(f"a matrix packed as {self} needs a multiple of {step} {what}, and this has {size}")
        codes, scales = packing.code_shape(rows, columns), packing.scale_shape(rows, columns)
        return Shapes((codes[0], codes[1]), (scales[0], scales[1]) if scales else None)


Formats = tuple[Format, Format, Format]  # of a layer's gate, up and down


def as_formats(layer: Sequence[Format | str]) -> Formats:
    if isinstance(layer, str) or not isinstance(layer, Sequence) or len(layer) != 3:
        raise ValueError(
            f"packing has {layer!r} for a layer; give each layer the formats of its gate, up and down,"
            ' such as ("q4_k", "q4_k", "q6_k")'
        )
    gate, up, down = (part if isinstance(part, Format) else Format(part) for part in layer)
    return gate, up, down


def check_packing(packing: str) -> None:
    if packing not in PACKINGS:
        raise ValueError(f"packing={packing!r} is unknown; use one of {list(PACKINGS)}")
