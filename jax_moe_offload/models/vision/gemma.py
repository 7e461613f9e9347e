"""The encoder of Gemma 4. Every image is scaled to about the same number of tokens."""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.checkpoint.vision import VisionFiles
from jax_moe_offload.models.vision.tower import Grid, Tower, dense, head_size, read_colours
from jax_moe_offload.models.weights import Tree, Weight

_USUAL_TOKENS, _MOST_TOKENS = 280, 1120
_NORMS = "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"


@dataclasses.dataclass(frozen=True, kw_only=True)
class GemmaTower(Tower):
    spellings = "<|image>", "<|image|>", "<image|>"

    table_rows: int  # of learned positions, for each axis
    epsilon: float
    standardizes: bool  # each column of the tokens, by a learned bias and scale

    @classmethod
    def of(cls, files: VisionFiles, output: int) -> Self:
        config, heads = files.encoder, files.encoder.integer("num_attention_heads", 12)
        required = {"hidden_activation": "gelu_pytorch_tanh", "use_clipped_linears": False}
        for key, value in (required | {"num_key_value_heads": heads}).items():
            config.require(key, value)
        merge = config.integer("pooling_kernel_size", 3, most=8)
        most_tokens = files.processor.integer("max_soft_tokens", _USUAL_TOKENS, most=_MOST_TOKENS)
        return cls(
            hidden=config.integer("hidden_size", 768),
            heads=heads,
            head_size=head_size(config, config.integer("head_dim", 64)),
            width=config.integer("intermediate_size", 3072),
            depth=config.integer("num_hidden_layers", 16, most=256),
            side=config.integer("patch_size", 16, most=64),
            merge=merge,
            output=output,
            theta=config.number("rope_theta", 100),
            most_tokens=most_tokens,
            colours=read_colours(files.processor, normalizes=False),
            looks_ahead=files.text.value("use_bidirectional_attention") == "vision",
            table_rows=config.integer("position_embedding_size", 10_240, least=most_tokens * merge),
            epsilon=config.number("rms_norm_eps", 1e-6),
            standardizes=config.flag("standardize"),
        )

    def grid(self, height: int, width: int) -> Grid:
        token = self.token_side
        scale = math.sqrt(self.most_tokens * token**2 / (height * width))
        rows, columns = (math.floor(scale * size / token) for size in (height, width))
        if rows and columns:
            return rows, columns
        length = min(max(height, width) // min(height, width), self.most_tokens)
        return (length, 1) if rows else (1, length)

    def weights(self) -> Tree:
        hidden, width, columns = self.hidden, self.width, self.heads * self.head_size

        def named(name: str, *shape: int, float32: bool = False) -> Weight:
            return Weight.named(f"model.vision_tower.{name}", *shape, float32=float32)

        def layer(name: str) -> Tree:
            return {
                "norms": [named(f"{name}.{norm}.weight", hidden) for norm in _NORMS],
                "qkv": [named(f"{name}.self_attn.{part}_proj.linear.weight", columns, hidden) for part in "qkv"],
                "qk_norms": [named(f"{name}.self_attn.{part}_norm.weight", self.head_size) for part in "qk"],
                "out": named(f"{name}.self_attn.o_proj.linear.weight", hidden, columns),
                "gate": named(f"{name}.mlp.gate_proj.linear.weight", width, hidden),
                "up": named(f"{name}.mlp.up_proj.linear.weight", width, hidden),
                "down": named(f"{name}.mlp.down_proj.linear.weight", hidden, width),
            }

        standard = [named(f"std_{part}", hidden, float32=True) for part in ("bias", "scale") if self.standardizes]
        return {
            "first": {
                "patches": named("patch_embedder.input_proj.weight", hidden, 3 * self.side**2),
                "positions": named("patch_embedder.position_embedding_table", 2, self.table_rows, hidden),
            },
            "layers": [layer(f"encoder.layers.{index}") for index in range(self.depth)],
            "last": {
                "standard": standard,
                "out": Weight.named("model.embed_vision.embedding_projection.weight", self.output, hidden),
            },
        }

    def table_entries(self, places: np.ndarray, extent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The table has the columns' positions, and then the rows'."""
        return places + np.array([self.table_rows, 0]), np.ones(places.shape)

    def embed_pixels(self, weights: Tree, pixels: jax.Array) -> jax.Array:
        return dense(2 * pixels.reshape(len(pixels), -1) - 1, weights["patches"])

    def project(self, weights: Tree, x: jax.Array, places: jax.Array) -> tuple[jax.Array, ...]:
        normed = self._norm(x, weights["norms"][0])
        queries, keys, values = (dense(normed, matrix).reshape(len(x), self.heads, -1) for matrix in weights["qkv"])

        def turn(heads: jax.Array, scale: jax.Array) -> jax.Array:
            by_column, by_row = jnp.split(self._norm(heads, scale), 2, axis=-1)
            return jnp.concatenate([self.turn(by_column, places[:, 1]), self.turn(by_row, places[:, 0])], axis=-1)

        return *map(turn, (queries, keys), weights["qk_norms"]), self._norm(values)

    def finish_layer(self, weights: Tree, x: jax.Array, attended: jax.Array) -> jax.Array:
        _, after_attention, before_mlp, after_mlp = weights["norms"]
        x += self._norm(dense(attended, weights["out"]), after_attention)
        normed = self._norm(x, before_mlp)
        activated = jax.nn.gelu(dense(normed, weights["gate"])) * dense(normed, weights["up"])
        return x + self._norm(dense(activated, weights["down"]), after_mlp)

    def to_tokens(self, weights: Tree, x: jax.Array) -> jax.Array:
        pooled = x.reshape(-1, self.merge**2, self.hidden).mean(axis=1) * self.hidden**0.5
        if self.standardizes:
            bias, scale = weights["standard"]
            pooled = (pooled - bias[None]) * scale[None]
        return dense(self._norm(pooled), weights["out"])

    def _norm(self, x: jax.Array, scale: jax.Array | None = None) -> jax.Array:
        normed = x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + self.epsilon)
        return normed if scale is None else normed * jnp.expand_dims(scale, range(x.ndim - 1))
