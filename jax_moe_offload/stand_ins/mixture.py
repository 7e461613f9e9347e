"""The type of each tensor of a GGUF, without the file."""

import dataclasses
from collections.abc import Mapping

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.checkpoint.gguf.conversion import Conversion
from jax_moe_offload.models.families import with_family_defaults
from jax_moe_offload.store.formats import Format, Formats


@dataclasses.dataclass(frozen=True)
class Mixture:
    """Types are named as `Format` names them, and tensors as llama.cpp does, without `blk.N.` and `.weight`."""

    default: str  # of the matrices that `types` lacks
    types: Mapping[str, str | Mapping[int, str]]  # one type for all layers, or one for each layer that has the tensor

    def packing(self, tensor: str) -> str:
        """`tensor` is a matrix's whole name in the file, such as `blk.3.attn_q.weight`."""
        kind, layer = tensor.removesuffix(".weight"), "0"
        if kind.startswith("blk."):
            _, layer, kind = kind.split(".", 2)
        types = self.types.get(kind, self.default)
        return types if isinstance(types, str) else types[int(layer)]


class MixtureFormats:
    """A `FormatSource` that answers as the GGUF would."""

    def __init__(self, config: Config, mixture: Mixture) -> None:
        config = with_family_defaults(config)
        self._config, self._mixture, self._conversion = config, mixture, Conversion(config, ())

    def format(self, name: str, shape: tuple[int, int]) -> Format | None:
        stored = self._conversion.find(name, shape)  # None if the file has it in halves, which are joined as floats
        format = Format(self._mixture.packing(stored.name)) if stored else None
        return format if format and format.is_packed else None

    def expert_formats(self, block: str, experts: int, hidden: int, width: int) -> Formats:
        prefix = self._conversion.layer_prefix(block)
        assert prefix is not None
        parts = self._conversion.experts(prefix, experts, hidden, width)
        gate, up, down = (Format(self._mixture.packing(stored.name)) for stored in parts)
        return gate, up, down

    def input_order(self, name: str) -> tuple[int, ...] | None:
        """A GGUF reorders a delta net's value heads, and they stay so if a quantisation block spans two."""
        stored = self._conversion.find(name, ())
        if stored is None or stored.runs is None:
            return None
        block = Format(self._mixture.packing(stored.name)).native.column_step
        return stored.runs if self._config.integer("linear_value_head_dim") % block else None
