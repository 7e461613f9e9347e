"""Qwen3.8-Flash-Next: Qwen3.5's blocks on several residual streams, with sparse attention and n-grams."""

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models import assembly
from jax_moe_offload.models.blocks.hyper_connection import HyperConnection
from jax_moe_offload.models.blocks.indexed_attention import IndexedAttention
from jax_moe_offload.models.blocks.interface import Mixer
from jax_moe_offload.models.blocks.ngrams import Ngrams
from jax_moe_offload.models.blocks.norm import RmsNorm
from jax_moe_offload.models.blocks.projection import Projection
from jax_moe_offload.models.decoder import Decoder
from jax_moe_offload.models.draft_assembly import QWEN_LAYER
from jax_moe_offload.models.draft_layer import DraftLayer
from jax_moe_offload.models.families import qwen3_5_moe
from jax_moe_offload.models.layer import Layer
from jax_moe_offload.ops.hyper_connection import Streams
from jax_moe_offload.ops.indexed_attention import Indexer

DEFAULTS = qwen3_5_moe.DEFAULTS | {
    "partial_rotary_factor": 1.0,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "hc_count": 4,
    "hc_lowrank": 320,
    "indexer_n_heads": 4,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ple_conv_kernel_size": 4,
}


def build(config: Config) -> Decoder:
    config.choice("hidden_act", ("silu",), "silu")
    linear = assembly.linear_layers(config, "indexed_attention", "qwen_sparse_attention")
    gate, with_ngrams = config.choice("output_gate_type", ("silu", "sigmoid"), "silu"), config.integers("ple_layer_ids")
    if not all(1 <= number <= len(linear) for number in with_ngrams):
        raise config.error("ple_layer_ids", f"a list of layers from 1 to {len(linear)}")

    def layer(index: int, name: str) -> Layer:
        mixer = assembly.delta_net(config, name, gate) if linear[index] else _attention(config, name)
        return _layer(config, name, mixer, _ngrams(config, name) if index + 1 in with_ngrams else None)

    last = _connection(config, "model.hyper_connection_mixer", injects=False)
    return assembly.stack(config, layer, last, streams=config.integer("hc_count"))


def draft_layer(config: Config) -> DraftLayer:
    hidden, streams, epsilon = config.integer("hidden_size"), config.integer("hc_count"), config.number("rms_norm_eps")
    return DraftLayer(
        RmsNorm("mtp.pre_fc_norm_embedding", hidden, epsilon, offset=1),
        RmsNorm("mtp.pre_fc_norm_hidden", streams * hidden, epsilon, offset=1),
        tuple(Projection(hidden, {f"mtp.fc_{part}": hidden}) for part in ("embedding", "hidden")),
        _layer(config, QWEN_LAYER, _attention(config, QWEN_LAYER)),
        _connection(config, "mtp.hyper_connection_mixer", injects=False),
        streams,
    )


def _layer(config: Config, name: str, mixer: Mixer, ngrams: Ngrams | None = None) -> Layer:
    routing = assembly.routing(config, renormalize=config.flag("norm_topk_prob", True))
    before_mixer, before_mlp = (_connection(config, f"{name}.{half}_hyper_connection") for half in ("attn", "mlp"))
    return Layer(before_mixer, mixer, before_mlp, assembly.gated_shared_mlp(config, name, routing), ngrams)


def _connection(config: Config, name: str, injects: bool = True) -> HyperConnection:
    sizes = config.integer("hc_count"), config.integer("hidden_size"), config.integer("hc_lowrank")
    return HyperConnection(name, Streams(*sizes, injects), config.number("rms_norm_eps"))


def _attention(config: Config, layer: str) -> IndexedAttention:
    attention, group = assembly.gated_attention(config, layer), config.integer("indexer_compress_ratio")
    config.require("indexer_kv_heads", 1)
    if (budget := config.integer("indexer_budget")) % group:
        raise config.error("indexer_budget", f"a multiple of indexer_compress_ratio, {group}")
    size = config.integer("indexer_head_dim", least=max(1, 2 * len(attention.heads.rope.frequencies)))
    indexer = Indexer(config.integer("indexer_n_heads"), size, group, budget // group, attention.heads.rope)
    return IndexedAttention(attention, indexer)


def _ngrams(config: Config, layer: str) -> Ngrams:
    hidden, order = config.integer("hidden_size"), config.integer("ngram_size", least=2, most=64)
    heads, width = config.integer("heads_per_ngram"), config.integer("ple_embed_dim", hidden)
    if width % ((order - 1) * heads):
        raise config.error("ple_embed_dim", f"a multiple of the {(order - 1) * heads} heads of all n-grams")
    ends = config.value("eos_token_id")
    end_id = (
        config.integers("eos_token_id")[0]
        if isinstance(ends, list) and ends
        else config.integer("eos_token_id", least=0)
    )
    taps, epsilon = config.integer("ple_conv_kernel_size"), config.number("rms_norm_eps")
    return Ngrams(f"{layer}.ple", hidden, config.integer("hc_count"), order, heads, width, taps, end_id, epsilon)
