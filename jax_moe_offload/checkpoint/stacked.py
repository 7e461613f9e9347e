"""Quantised experts that share a tensor, presented as the tensors that each would have on its own.

compressed-tensors packs `experts.gate_up_proj` into `gate_up_proj_packed`, `_scale` and `_zero_point`. Each has an axis
of experts, and then the gate's rows before up's.
"""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from jax_moe_offload.checkpoint.index import Index
from jax_moe_offload.checkpoint.matrices import Headers
from jax_moe_offload.checkpoint.safetensors import FLOATS, Header

_OWN_NAME = re.compile(r"(?P<prefix>.*\.)(?P<expert>\d+)\.(?P<part>gate|up|down)_proj\.weight(?P<suffix>_\w+)")


@dataclasses.dataclass(frozen=True)
class StackedExperts:
    """Answers as an `Index` does. `headers` is the index's `header` or `peek_header`."""

    index: Index
    headers: Headers
    experts: int

    def __contains__(self, name: str) -> bool:
        return self.header(name) is not None

    def header(self, name: str) -> Header | None:
        match = _OWN_NAME.fullmatch(name)
        if match is None or (stack := self.headers(_stack_name(match))) is None:
            return None
        rows = tuple(size // _parts_in_stack(match) for size in stack.shape[1:2])
        return Header(stack.dtype, (*rows, *stack.shape[2:]))

    def view(self, name: str, shape: tuple[int, ...], dtypes: Sequence[str] = FLOATS) -> np.ndarray:
        match = _OWN_NAME.fullmatch(name)
        assert match is not None
        rows = tuple(size * _parts_in_stack(match) for size in shape[:1])
        own = self.index.view(_stack_name(match), (self.experts, *rows, *shape[1:]), dtypes)[int(match["expert"]), ...]
        if match["part"] == "down" or not shape:
            return own
        return own[: shape[0]] if match["part"] == "gate" else own[shape[0] :]

    def read(self, name: str, shape: tuple[int, ...], dtypes: Sequence[str] = FLOATS) -> np.ndarray:
        return np.array(self.view(name, shape, dtypes))


def _stack_name(match: re.Match[str]) -> str:
    return f"{match['prefix']}{'down' if match['part'] == 'down' else 'gate_up'}_proj{match['suffix']}"


def _parts_in_stack(match: re.Match[str]) -> int:
    return 1 if match["part"] == "down" else 2
