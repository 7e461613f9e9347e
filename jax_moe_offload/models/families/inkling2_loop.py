"""Inkling-2-Mini, for text: its middle layers run several times, and each block attends to earlier layers' outputs.

The residual stream has a slot for the embedding, and one for the sum of each group of layers. A looped group has two,
which its passes take in turn, so that each can read what the last one left. Every visit to a layer is a `Layer` with a
cache of its own, and the later ones borrow the first one's weights and experts.
"""

import dataclasses
from typing import NamedTuple

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.checkpoint.interleaved import looped_layers
from jax_moe_offload.models import assembly
from jax_moe_offload.models.blocks.depth_connection import PENDING, DepthConnection, EmbeddingNorm, MlpConvolution
from jax_moe_offload.models.blocks.interface import Prelude
from jax_moe_offload.models.blocks.norm import RmsNorm
from jax_moe_offload.models.blocks.relative_attention import RelativeAttention
from jax_moe_offload.models.blocks.short_convolution import Convolution
from jax_moe_offload.models.blocks.sparse_mlp import SparseMlp
from jax_moe_offload.models.decoder import MAX_LAYERS, Decoder
from jax_moe_offload.models.layer import Layer
from jax_moe_offload.models.weights import Weight
from jax_moe_offload.ops.depth_mix import DepthMix, MixWeights
from jax_moe_offload.ops.relative_heads import RelativeHeads
from jax_moe_offload.ops.short_convolution import MOST_TAPS, ShortConvolution
from jax_moe_offload.pool import Activation

DEFAULTS = {
    "vocab_size": 201024,
    "unpadded_vocab_size": 200058,
    "hidden_size": 2304,
    "num_hidden_layers": 24,
    **{f"{kind}num_attention_heads": 24 for kind in ("", "swa_")},
    **{f"{kind}num_key_value_heads": 8 for kind in ("", "swa_")},
    **{f"{kind}head_dim": 128 for kind in ("", "swa_")},
    "sliding_window_size": 1024,
    "d_rel": 16,
    "rel_extent": 1024,
    "log_scaling_n_floor": 8192,
    "log_scaling_alpha": 0.1,
    "qk_l2_clip_threshold": 512**0.5,
    "rel_l2_clip_threshold": 8.0,
    "n_layers_per_attn_res_block": 6,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "route_scale": 8.0,
    "mlp_gate_softcap": 4.0,
    "mlp_up_softcap": 25.0,
    "final_logit_softcapping": 30.0,
    "rms_norm_eps": 1e-6,
}
_FIXED = {
    "scoring_func": "sigmoid",
    "n_shared_experts": 0,
    "q_bias": False,
    "o_bias": False,
    "use_value_norm_no_gamma": True,
    "attn_res_normalize_values": True,
    "tie_word_embeddings": False,
}
_EMBEDDING = PENDING + 1  # its slot


class _Loop(NamedTuple):
    layers: range
    passes: int
    rank: int  # of the gates
    group: int  # the layers that share a slot
    depth: int  # all layers, each counted once

    @property
    def visits(self) -> list[tuple[int, int]]:
        """The layer and the pass of each visit, in order. The layers after the loop count as part of its last pass."""
        before = [(index, 0) for index in range(self.layers.start)]
        looped = [(index, turn) for turn in range(self.passes) for index in self.layers]
        return before + looped + [(index, self.passes - 1) for index in range(self.layers.stop, self.depth)]

    @property
    def slots(self) -> int:
        return self.slot(self.depth - 1, 0) + 1 + len(self.layers) // self.group * (self.passes > 1)

    def slot(self, index: int, turn: int) -> int:
        """The one that a layer writes to in the pass `turn`."""
        if turn % 2 and index in self.layers:
            return self.slot(self.depth - 1, 0) + 1 + (index - self.layers.start) // self.group
        return _EMBEDDING + 1 + index // self.group

    def sources(self, layers: int, turn: int) -> tuple[int, ...]:
        """The slots that are filled once so many layers have written to theirs."""
        return _EMBEDDING, *(self.slot(index, turn) for index in range(0, layers, self.group))

    def messages(self, index: int, turn: int) -> tuple[int, ...]:
        """The slots of the pass before, which a looped layer also reads."""
        return tuple(
            self.slot(first, turn - 1) for first in self.layers[:: self.group] if turn and index in self.layers
        )


def build(config: Config) -> Decoder:
    for key, value in _FIXED.items():
        config.require(key, value)
    loop, hidden, layers = _loop(config), config.integer("hidden_size"), list[Layer]()
    sliding, visits = _sliding_layers(config), loop.visits
    first_visits = {index: place for place, (index, _) in reversed(list(enumerate(visits)))}

    embedding_norm = EmbeddingNorm(RmsNorm("model.embed_tokens.embed_norm", hidden, config.number("rms_norm_eps")))
    convolutions = (_mlp_convolution(config, index, loop.slot(index, turn)) for index, turn in visits)
    preludes: list[Prelude] = [embedding_norm, *convolutions]
    # A visit's last convolution is the next one's prelude, so the stack ends with a layer that has only a prelude.
    for place, prelude in enumerate(preludes):
        holders = {"prelude": first_visits[visits[place - 1][0]] + 1} if place else {}
        layer = Layer()
        if place < len(visits):
            index, turn = visits[place]
            layer = _layer(config, loop, index, turn, sliding[index]).at(place)
            holders |= dict.fromkeys(layer.weights(), first_visits[index])
        borrowed = tuple((part, holder) for part, holder in holders.items() if holder != place)
        layers.append(dataclasses.replace(layer, prelude=prelude, borrowed=borrowed))

    query = Weight.named("model.final_input.query", hidden, float32=True)
    last = DepthMix(hidden, config.number("rms_norm_eps"), loop.sources(loop.depth, loop.passes - 1))
    vocabulary = config.integer("unpadded_vocab_size", most=config.integer("vocab_size"))
    return Decoder(
        vocabulary,
        hidden,
        tuple(layers),
        DepthConnection(last, MixWeights(query, Weight.named("model.norm.weight", hidden))),
        tied=False,
        trained_context=config.integer(
            "model_max_length", config.integer("max_position_embeddings", 2**20, most=2**31), most=2**31
        ),
        streams=loop.slots,
        logit_cap=config.number("final_logit_softcapping"),
        padding_rows=config.integer("vocab_size") - vocabulary,
    )


def _loop(config: Config) -> _Loop:
    """The published config has a section for the loop, and transformers writes keys of its own beside it."""
    layers, count = looped_layers(config), assembly.layer_count(config)
    group = config.integer("n_layers_per_attn_res_block")
    if not layers or layers.stop > count or layers.start % group or layers.stop % group:
        raise config.error("loop_config", f"a loop over whole groups of {group} among the {count} layers, not {layers}")
    own, most = config.part("loop_config"), (MAX_LAYERS - count) // len(layers) + 1
    passes = own.integer("num_passes", config.integer("loop_num_passes", 3, most=max(most, 3)), most=most)
    return _Loop(layers, passes, own.integer("gate_rank", config.integer("loop_gate_rank", 64)), group, count)


def _sliding_layers(config: Config) -> list[bool]:
    indices = range(assembly.layer_count(config))
    local = config.integers("local_layer_ids") if "local_layer_ids" in config else [i for i in indices if i % 6 < 5]
    usual = ["hybrid_sliding" if index in local else "hybrid" for index in indices]
    return [kind != "hybrid" for kind in config.choices("layer_types", ("hybrid", "hybrid_sliding"), usual)]


def _layer(config: Config, loop: _Loop, index: int, turn: int, sliding: bool) -> Layer:
    name, hidden, messages = f"model.layers.{index}", config.integer("hidden_size"), loop.messages(index, turn)

    def joined(tensors: list[str], *shape: int, float32: bool = False) -> Weight:
        return Weight(tuple((f"{name}.{tensor}", shape) for tensor in tensors), float32=float32)

    def connection(query: Weight | None, norms: list[str], gates: list[str], written: int) -> DepthConnection:
        weights = MixWeights(query, joined([f"{norm}.weight" for norm in norms], hidden))
        if index in loop.layers:
            weights = weights._replace(
                message_queries=joined([f"{gate}_message_query" for gate in gates], 1, hidden, float32=True),
                down=joined([f"{gate}_message_gate.down_proj.weight" for gate in gates], loop.rank, 2 * hidden),
                forget=joined([f"{gate}_message_gate.forget_gate_proj.weight" for gate in gates], hidden, loop.rank),
                admit=joined([f"{gate}_message_gate.message_gate_proj.weight" for gate in gates], hidden, loop.rank),
            )
        outputs = len(gates if messages else norms)
        mix = DepthMix(hidden, config.number("rms_norm_eps"), loop.sources(written, turn), messages, outputs)
        return DepthConnection(mix, weights)

    shape = (hidden,) if sliding else (3, hidden)
    query = Weight.named(f"{name}.attention_input.query", *shape, float32=True) if index else None
    norms = ["input_layernorm"] if sliding else [f"{letter}_input_layernorm" for letter in "qkv"]
    before_mixer = connection(query, norms, ["q", "k", "v"], index)
    mlp_query = Weight.named(f"{name}.mlp_input.query", hidden, float32=True)
    return Layer(
        dataclasses.replace(before_mixer, slot=loop.slot(index, turn), replaces=index % loop.group == 0),
        _attention(config, name, sliding),
        connection(mlp_query, ["post_attention_layernorm"], ["mlp"], index + 1),
        _experts(config, f"{name}.mlp"),
    )


def _attention(config: Config, layer: str, sliding: bool) -> RelativeAttention:
    kind, window = "swa_" * sliding, config.integer("sliding_window_size") if sliding else None
    heads = RelativeHeads(
        count=config.integer(f"{kind}num_attention_heads"),
        kv_heads=config.integer(f"{kind}num_key_value_heads"),
        size=config.integer(f"{kind}head_dim", most=assembly.MAX_HEAD_SIZE),
        relative_size=config.integer("d_rel", most=assembly.MAX_HEAD_SIZE),
        reach=window or config.integer("rel_extent"),
        longest=config.number("qk_l2_clip_threshold"),
        longest_relative=config.number("rel_l2_clip_threshold"),
        growth=0.0 if sliding else config.number("log_scaling_alpha", zero=True),
        floor=config.integer("log_scaling_n_floor"),
    )
    return RelativeAttention(
        layer, config.integer("hidden_size"), heads, _taps(config), config.number("rms_norm_eps"), window
    )


def _experts(config: Config, name: str) -> SparseMlp:
    width = config.integer("intermediate_size", config.integer("moe_intermediate_size", 1152))
    routing = assembly.routing(config, scoring="sigmoid", scale=config.number("route_scale"))
    caps = config.number("mlp_gate_softcap"), config.number("mlp_up_softcap")
    bias = assembly.choice_bias(config, f"{name}.gate")
    activation = Activation(function="soft_capped", caps=caps)
    return assembly.sparse_mlp(config, name, width, routing, activation=activation, choice_bias=bias)


def _mlp_convolution(config: Config, index: int, slot: int) -> MlpConvolution:
    sizes = ShortConvolution(config.integer("hidden_size"), _taps(config))
    return MlpConvolution(Convolution(f"model.layers.{index}.post_mlp_convolution", sizes), slot)


def _taps(config: Config) -> int:
    return config.integer("sconv_kernel_size", config.integer("conv_kernel_size", 4, most=MOST_TAPS), most=MOST_TAPS)
