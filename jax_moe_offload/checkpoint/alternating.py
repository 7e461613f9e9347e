"""Inkling's experts: `w13_weight` [E, 2I, H] with gate and up in alternate rows, and `w2_weight` [E, H, I].

Each holds floats, NVFP4 or MXFP8, which its dtype tells.
"""

import dataclasses

import ml_dtypes
import numpy as np

from jax_moe_offload.checkpoint.index import Index
from jax_moe_offload.checkpoint.matrices import Headers
from jax_moe_offload.checkpoint.quantization import MXFP8, NVFP4_GROUP
from jax_moe_offload.checkpoint.safetensors import DTYPES, FLOATS
from jax_moe_offload.checkpoint.schemes import Scheme, layer_formats
from jax_moe_offload.store import Matrices, Packed
from jax_moe_offload.store.formats import Format, Formats

GATE_UP, _DOWN = "w13_weight", "w2_weight"
_SCHEMES = {"U8": Scheme("nvfp4"), "F8_E4M3": MXFP8}


@dataclasses.dataclass(frozen=True)
class AlternatingExperts:
    index: Index
    prefix: str
    experts: int
    hidden: int
    width: int

    def formats(self, headers: Headers) -> Formats | None:
        formats, plain = list[Format | None](), "bfloat16"
        for tensor in (GATE_UP, GATE_UP, _DOWN):
            dtype = header.dtype if (header := headers(self.prefix + tensor)) else ""
            scheme = _SCHEMES.get(dtype)
            formats.append(scheme and scheme.format(self.prefix + tensor, self._shape(tensor)[1:]))
            plain = DTYPES[dtype].name if dtype in FLOATS else plain
        return layer_formats(formats, plain)

    def read(self) -> tuple[Matrices, Matrices, Matrices]:
        """Gate, up and down."""
        return (
            self._rows(GATE_UP, slice(0, None, 2)),
            self._rows(GATE_UP, slice(1, None, 2)),
            self._rows(_DOWN, slice(None)),
        )

    def _shape(self, tensor: str) -> tuple[int, int, int]:
        return (
            (self.experts, 2 * self.width, self.hidden)
            if tensor == GATE_UP
            else (self.experts, self.hidden, self.width)
        )

    def _rows(self, tensor: str, rows: slice) -> Matrices:
        index, name, (*leading, columns) = self.index, self.prefix + tensor, self._shape(tensor)

        def view(suffix: str, group: int, *dtypes: str) -> np.ndarray:
            return index.view(name + suffix, (*leading, columns // group), dtypes)[:, rows]

        match header.dtype if (header := index.header(name)) else None:
            case "U8":
                largest = index.read(f"{name}_amax", (self.experts,)).astype(np.float32)
                factors = (largest / index.read(f"{name}_outer_scale_denominator", (1,))).reshape(-1, 1, 1)
                return Packed("nvfp4", view("", 2, "U8"), view("_scale", NVFP4_GROUP, "F8_E4M3"), factors=factors)
            case "F8_E4M3":
                exponents = np.asarray(view("_scale", MXFP8.group, "U8")).view(ml_dtypes.float8_e8m0fnu)
                return Packed(MXFP8.packing, view("", 1, "F8_E4M3"), exponents.astype(MXFP8.scale_dtype))
        return view("", 1, *FLOATS)
