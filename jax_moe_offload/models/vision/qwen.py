"""The encoder of Qwen3.5 and Qwen3.8-Flash-Next. An image keeps its own size, within limits."""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.checkpoint.vision import VisionFiles
from jax_moe_offload.models.vision.tower import MOST_IMAGE_TOKENS, Grid, Tower, dense, head_size, read_colours
from jax_moe_offload.models.weights import Tree, Weight

_EPSILON = 1e-6
_FRAMES = 2  # A patch has this many frames of a video. An image is repeated in them.
_SECTIONS = [11, 11, 10]
_FEWEST_PIXELS, _MOST_PIXELS = 2**16, 2**24  # as published


@dataclasses.dataclass(frozen=True, kw_only=True)
class QwenTower(Tower):
    spellings = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"

    table_side: int  # The learned positions are a square, which is stretched over the image.
    fewest_pixels: int

    @classmethod
    def of(cls, files: VisionFiles, output: int, rope_pairs: int) -> Self:
        config, processor = files.encoder, files.processor
        required = {"hidden_act": "gelu_pytorch_tanh", "in_channels": 3, "temporal_patch_size": _FRAMES}
        for key, value in (required | {"deepstack_visual_indexes": [], "out_hidden_size": output}).items():
            config.require(key, value)
        hidden, heads = config.integer("hidden_size", 1152), config.integer("num_heads", 16)
        side, merge = config.integer("patch_size", 16, most=64), config.integer("spatial_merge_size", 2, most=8)

        def pixels(key: str, edge: str, usual: int) -> int:
            return processor.integer(key, processor.part("size").integer(edge, usual, most=2**40), most=2**40)

        sections = files.text.integers("mrope_section") or _SECTIONS
        if len(sections) != 3:
            raise files.text.error("mrope_section", "a list of three")
        most_tokens = pixels("max_pixels", "longest_edge", _MOST_PIXELS) // (side * merge) ** 2
        return cls(
            hidden=hidden,
            heads=heads,
            head_size=head_size(config, hidden // heads),
            width=config.integer("intermediate_size", 4304),
            depth=config.integer("depth", 27, most=256),
            side=side,
            merge=merge,
            output=output,
            theta=config.number("rope_theta", 10_000),
            most_tokens=min(max(most_tokens, 1), MOST_IMAGE_TOKENS),
            colours=read_colours(processor, normalizes=True),
            rope_axes=tuple(pair % 3 * (pair < 3 * sections[pair % 3]) for pair in range(rope_pairs)),
            table_side=math.isqrt(config.integer("num_position_embeddings", 2304)),
            fewest_pixels=pixels("min_pixels", "shortest_edge", _FEWEST_PIXELS),
        )

    def grid(self, height: int, width: int) -> Grid:
        token = self.token_side
        rows, columns = round(height / token), round(width / token)
        if rows * columns > self.most_tokens:
            shrink = math.sqrt(height * width / (self.most_tokens * token**2))
            rows, columns = (max(1, math.floor(size / shrink / token)) for size in (height, width))
        elif rows * columns * token**2 < self.fewest_pixels:
            growth = math.sqrt(self.fewest_pixels / (height * width))
            rows, columns = (math.ceil(size * growth / token) for size in (height, width))
        # A thin strip can still have too many tokens. transformers refuses one, and here it is squeezed.
        rows = min(rows, self.most_tokens)
        return rows, min(columns, self.most_tokens // rows)

    def weights(self) -> Tree:
        hidden, merged = self.hidden, self.hidden * self.merge**2

        def with_bias(name: str, *shape: int) -> tuple[Weight, Weight]:
            module = f"model.visual.{name}"
            return Weight.named(f"{module}.weight", *shape), Weight.named(f"{module}.bias", shape[0])

        def layer(name: str) -> Tree:
            return {
                "attention_norm": with_bias(f"{name}.norm1", hidden),
                "qkv": with_bias(f"{name}.attn.qkv", 3 * hidden, hidden),
                "out": with_bias(f"{name}.attn.proj", hidden, hidden),
                "mlp_norm": with_bias(f"{name}.norm2", hidden),
                "up": with_bias(f"{name}.mlp.linear_fc1", self.width, hidden),
                "down": with_bias(f"{name}.mlp.linear_fc2", hidden, self.width),
            }

        return {
            "first": {
                "patches": with_bias("patch_embed.proj", hidden, 3, _FRAMES, self.side, self.side),
                "positions": Weight.named("model.visual.pos_embed.weight", self.table_side**2, hidden),
            },
            "layers": [layer(f"blocks.{index}") for index in range(self.depth)],
            "last": {
                "norm": with_bias("merger.norm", hidden),
                "up": with_bias("merger.linear_fc1", merged, merged),
                "down": with_bias("merger.linear_fc2", self.output, merged),
            },
        }

    def table_entries(self, places: np.ndarray, extent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Bilinear, with the image's corners on the table's."""
        exact = (places * (self.table_side - 1) / np.maximum(extent - 1, 1))[:, None]
        corners = np.floor(exact) + np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
        entries = np.minimum(corners, self.table_side - 1) @ np.array([self.table_side, 1])
        return entries, (1 - abs(exact - corners)).prod(axis=-1)

    def embed_pixels(self, weights: Tree, pixels: jax.Array) -> jax.Array:
        frames = jnp.repeat(pixels.transpose(0, 3, 1, 2), _FRAMES, axis=1)
        return dense(frames.reshape(len(pixels), -1), *weights["patches"])

    def project(self, weights: Tree, x: jax.Array, places: jax.Array) -> tuple[jax.Array, ...]:
        projected = dense(_layer_norm(x, *weights["attention_norm"]), *weights["qkv"])
        queries, keys, values = projected.reshape(len(x), 3, self.heads, -1).swapaxes(0, 1)

        def turn(heads: jax.Array) -> jax.Array:
            """A head's quarters go by row, column, row and column. Their order does not change a score."""
            quarters = heads.reshape(len(x), self.heads, 2, 2, -1)
            halves = (
                self.turn(quarters[:, :, :, axis].reshape(len(x), self.heads, -1), places[:, axis]) for axis in (0, 1)
            )
            return jnp.concatenate(list(halves), axis=-1)

        return turn(queries) * self.head_size**-0.5, turn(keys), values

    def finish_layer(self, weights: Tree, x: jax.Array, attended: jax.Array) -> jax.Array:
        x += dense(attended, *weights["out"])
        return x + dense(jax.nn.gelu(dense(_layer_norm(x, *weights["mlp_norm"]), *weights["up"])), *weights["down"])

    def to_tokens(self, weights: Tree, x: jax.Array) -> jax.Array:
        merged = _layer_norm(x, *weights["norm"]).reshape(-1, self.hidden * self.merge**2)
        return dense(jax.nn.gelu(dense(merged, *weights["up"]), approximate=False), *weights["down"])


def _layer_norm(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    return jax.nn.standardize(x, epsilon=_EPSILON, variance=x.var(axis=-1, keepdims=True)) * scale[None] + bias[None]
