"""Weights in few bits, which stay so in RAM, over PCIe and on the device."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jax_moe_offload.store.formats import BLOCKED, GROUPED, GROUPS, Format, check_packing

# One array with the experts along its first axis, or an array for each expert.
Arrays = np.ndarray | jax.Array | Sequence[np.ndarray | jax.Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """A matrix `[out, in]` as a file has it. For `add_layer`, every array has a layer's experts as a first axis.

    | packing            | codes: bytes [out, a row's]        | scales                                              |
    | "int8", "int4"     | two's complement, low half first   | floats, kept as bfloat16, for 1 x 64 and 1 x 32     |
    | "fp8"              | e4m3                               | floats, kept as float32, for 128 x 128              |
    | "mxfp4"            | e2m1, low half first               | uint8 s, standing for 2 ** (s - 127), for 1 x 32    |
    | "nvfp4"            | e2m1, low half first               | e4m3 for 1 x 16, times `factors`, floats [1, 1]     |
    | "q4_k" and so on   | GGUF's blocks                      | none                                                |
    | "mxfp4_blocks"     | GGUF's blocks of MXFP4             | none                                                |
    | "nvfp4_blocks"     | GGUF's blocks of NVFP4             | none; `factors`, floats [1, 1], are optional        |
    | "int8_groups"      | two's complement                   | floats [out, groups], which keep their dtype        |
    | "fp8_groups"       | e4m3                               | the same                                            |
    | "uint4", "uint8"   | unsigned, low half first           | the same; `zeros`, bytes shaped alike, are optional |
    | "gptq4", "gptq8"   | those of GPTQ's int32 [words, out] | the same as "uint4"                                 |
    | "awq4"             | those of AWQ's int32 [in, words]   | the same as "uint4"                                 |

    A weight is its code, less its zero point, times its scale. Codes have any dtype of one byte. Where scales are
    apart from the codes, the last block of a row or column may be ragged, but groups must divide a row.
    """

    packing: str
    codes: Arrays
    scales: Arrays | None = None
    zeros: Arrays | None = None
    factors: Arrays | None = None

    def __post_init__(self) -> None:
        check_packing(self.packing)
        needed = {"scales": self.packing not in BLOCKED, "factors": self.packing == "nvfp4"}
        if self.packing == "nvfp4_blocks":
            del needed["factors"]
        for name, is_needed in needed.items():
            if (getattr(self, name) is not None) != is_needed:
                raise ValueError(f"weights packed as {self.packing} {'need' if is_needed else 'take no'} {name}")

    def format(self, columns: int) -> Format:
        if self.packing not in GROUPED:
            return Format(self.packing, zeros=self.zeros is not None)
        assert self.scales is not None
        scales = np.asarray(self.scales[0]) if isinstance(self.scales, Sequence) else self.scales
        groups = scales.shape[-1]
        if not groups or columns % groups:
            raise ValueError(f"{groups} groups of scales do not divide the {columns} columns of a matrix")
        group = GROUPS[-1] if groups == 1 else columns // groups
        dtype = "float32" if scales.dtype == np.float64 else scales.dtype.name
        return Format(self.packing, group, dtype, self.zeros is not None)
