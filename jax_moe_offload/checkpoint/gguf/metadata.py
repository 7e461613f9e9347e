"""A GGUF's metadata and tensor names, as one architecture reads them."""

import re
from typing import Any

from jax_moe_offload.checkpoint.gguf.files import Files

_IN_LAYER = re.compile(r"blk\.(0|[1-9][0-9]{0,5})\.(.+)")
_MAX_BLOCKS = 2**12


class GgufModel:
    """The metadata without its architecture's prefix, and the tensors of the layers that are run."""

    def __init__(self, files: Files, architecture: str) -> None:
        self.metadata, self.tensors, self._prefix = files.metadata, files.tensors, f"{architecture}."
        self.blocks = self.integer("block_count", most=_MAX_BLOCKS)
        # The last blocks may be for multi-token prediction.
        self.layers = self.blocks - self.integer("nextn_predict_layers", 0, least=0, most=self.blocks - 1)
        if architecture == "deepseek4" and f"blk.{self.layers}.nextn.eh_proj.weight" not in files.tensors:
            self.layers = self.blocks  # ds4's files declare that block, and neither have nor count it.
        matches = {name: _IN_LAYER.fullmatch(name) for name in files.tensors}
        # Each tensor's name within its layer, or None if it is in none.
        self.kinds = {
            name: match[2] if match and int(match[1]) < self.layers else None
            for name, match in matches.items()
            if not (match and self.layers <= int(match[1]) < self.blocks)
        }

    def key(self, name: str) -> str:
        return self._prefix + name

    def integer(self, name: str, default: int | None = None, **limits: int) -> int:
        return self.metadata.integer(self.key(name), default, **limits)

    def number(self, name: str, default: float | None = None) -> float:
        return self.metadata.number(self.key(name), default)

    def value(self, name: str) -> object:
        """Unchecked, for a key that may be absent. The family checks it."""
        return self.metadata.value(self.key(name))

    def by_layer(self, name: str) -> list[Any]:
        """Numbers or flags."""
        values = self.value(name)
        if not isinstance(values, list) or len(values) != self.blocks or isinstance(values[0], str):
            raise self.metadata.error(self.key(name), f"a list with an entry for each of the {self.blocks} blocks")
        return values[: self.layers]

    def counts(self, name: str) -> list[int]:
        """For each layer, from a list or from one number for all."""
        if not isinstance(self.value(name), list):
            return [self.integer(name)] * self.layers
        self.metadata.integers(self.key(name))
        return self.by_layer(name)

    def has(self, *kinds: str) -> bool:
        return any(kind in kinds for kind in self.kinds.values())

    @property
    def has_qkv_bias(self) -> bool:
        return self.has("attn_q.bias", "attn_k.bias", "attn_v.bias", "attn_qkv.bias", "attn_output.bias")

    @property
    def heads(self) -> int:
        """The most of any layer."""
        return max(1, *self.counts("attention.head_count"))

    @property
    def head_size(self) -> int:
        usual = self.integer("embedding_length") // self.heads
        return self.integer("attention.key_length", usual)
