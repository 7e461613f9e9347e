"""ggml's types of tensor, by the number that a GGUF gives them."""

import math
from typing import NamedTuple

from jax_moe_offload.store.formats import FLOATS, NAMED


class TensorType(NamedTuple):
    name: str
    packing: str  # as `Format` names it
    block: int  # weights that are stored together
    block_bytes: int

    @property
    def is_packed(self) -> bool:
        return self.packing not in (*FLOATS, "int32")

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) // self.block * self.block_bytes


def _gguf_name(packing: str) -> str:
    return {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}.get(
        packing, packing.removesuffix("_blocks").upper()
    )


SUPPORTED = {
    named.gguf_number: TensorType(_gguf_name(packing), packing, named.block_columns, named.block_bytes)
    for packing, named in NAMED.items()
    if named.gguf_number >= 0
}
EXPERT_TABLE = "ffn_gate_tid2eid.weight"  # the one kind of tensor that holds integers

_I32 = 26
_OTHERS = {
    9: "Q8_1",
    15: "Q8_K",
    24: "I8",
    25: "I16",
    _I32: "I32",
    27: "I64",
    28: "F64",
    34: "TQ1_0",
    35: "TQ2_0",
    41: "Q1_0",
    43: "F8_E4M3",
}


def type_of(name: str, number: int) -> TensorType | None:
    """None if this library does not run such a tensor in that type."""
    if name.endswith(EXPERT_TABLE):
        return TensorType("I32", "int32", 1, 4) if number == _I32 else None
    return SUPPORTED.get(number)


def unsupported_name(number: int) -> str:
    return _OTHERS.get(number, f"number {number}")
