"""The metadata and the tensors that llama.cpp wants of each family that it is given with random weights."""

from typing import NamedTuple

import numpy as np

from jax_moe_offload.bench.llama_cpp import LLAMA_CPP
from jax_moe_offload.models import Decoder
from jax_moe_offload.models.blocks.attention import Attention
from jax_moe_offload.models.blocks.delta_net import DeltaNet
from jax_moe_offload.models.blocks.hyper_connection import HyperConnection
from jax_moe_offload.models.blocks.indexed_attention import IndexedAttention

TABLE = "per_layer_token_embd.weight"

_TABLE_ROWS = 65521  # as short as this library's random table
_STREAM_SCALE = 1 / 64  # A hyper-connection's gates then all stay near a half, and do not turn what a router sees.

Value = int | float | str | list[int] | np.ndarray  # An array holds 64-bit numbers.
_Shapes = dict[str, tuple[int, ...]]  # in NumPy's order


class Architecture(NamedTuple):
    """Tensors are apart as in the published files, though llama.cpp's converter now joins some."""

    name: str
    metadata: dict[str, Value]  # without the architecture's prefix
    matrices: _Shapes  # whose values are random
    arrays: dict[str, np.ndarray]  # whose values matter. The embedding and the routers are in neither.

    def integer(self, key: str) -> int:
        value = self.metadata[key]
        assert isinstance(value, int)
        return value

    def add(self, prefix: str, matrices: _Shapes, arrays: dict[str, np.ndarray]) -> None:
        self.matrices.update({f"{prefix}{name}.weight": shape for name, shape in matrices.items()})
        self.arrays.update({f"{prefix}{name}": array for name, array in arrays.items()})


def qwen35moe(decoder: Decoder) -> Architecture:
    """The norms' scales are ones, so that a router sees the direction of the embedding."""
    model, ones = _hybrid("qwen35moe", decoder), np.ones(decoder.hidden)
    model.add("", {}, {"output_norm.weight": ones})
    for layer in range(len(decoder.layers)):
        model.add(f"blk.{layer}.", {}, {"attn_norm.weight": ones, "post_attention_norm.weight": ones})
    return model


def qwen4exp(decoder: Decoder) -> Architecture:
    model, hidden, wide, mixing = _hybrid("qwen4exp", decoder), decoder.hidden, decoder.residual_width, decoder.norm
    assert isinstance(mixing, HyperConnection)
    rank = mixing.streams.rank
    model.metadata.update({"hyper_connection.count": decoder.streams, "hyper_connection.low_rank": rank})
    gates: _Shapes = {"down": (rank, wide), "up": (wide, rank)}
    norm = np.full(wide, _STREAM_SCALE)
    model.add("output_hc_", gates, {"norm.weight": norm})
    ratios = []
    for index, layer in enumerate(decoder.layers):
        for half in "attn", "ffn":
            model.add(f"blk.{index}.hc_{half}_", gates | {"inject": (decoder.streams, wide)}, {"norm.weight": norm})
        own = layer.mixer.indexer if isinstance(layer.mixer, IndexedAttention) else None
        ratios.append(own.group if own else 0)
        if own:
            sizes = {"head_count": own.heads, "key_length": own.size, "top_k": own.top_groups * own.group}
            model.metadata.update({f"attention.indexer.{key}": size for key, size in sizes.items()})
            matrices: _Shapes = {"q_proj": (own.heads * own.size, hidden), "k_proj": (own.size, hidden)}
            model.add(f"blk.{index}.indexer.", matrices, {f"{part}_norm.weight": np.ones(own.size) for part in "qk"})
    model.metadata["attention.compress_ratios"] = ratios
    _add_ngrams(model, decoder)
    return model


ARCHITECTURES = {"qwen3_5_moe": qwen35moe, "qwen4_exp": qwen4exp}  # by `model_type`


def _add_ngrams(model: Architecture, decoder: Decoder) -> None:
    found = [(index, layer.ngrams) for index, layer in enumerate(decoder.layers) if layer.ngrams]
    if not found:
        return
    (index, ngrams), *others = found
    if others or not isinstance(decoder.layers[index].mixer, DeltaNet):
        raise ValueError(f"{LLAMA_CPP} needs ple_layer_ids to name one layer at most, and that of linear_attention")
    heads, wide = (ngrams.order - 1) * ngrams.heads, decoder.residual_width
    model.metadata.update(
        {
            "embedding_length_per_layer_input": ngrams.width // heads,
            "ple.layers": [index],
            "ple.ngram_size": ngrams.order,
            "ple.heads_per_ngram": ngrams.heads,
            "ple.conv_kernel": ngrams.taps,
            "ple.eos_token_id": ngrams.end_id,
            "ple.layer_multipliers": 2 * np.random.default_rng(0).integers(2**40, size=ngrams.order) + 1,
            "ple.head_offsets": np.zeros(heads),
            "ple.head_vocab_sizes": np.full(heads, _TABLE_ROWS),
        }
    )
    model.matrices[TABLE] = _TABLE_ROWS, ngrams.width // heads
    arrays = {f"norm_{part}.weight": np.ones(wide) for part in ("key", "query", "conv")}
    arrays["conv1d.weight"] = np.full((wide, ngrams.taps), 1 / ngrams.taps)
    model.add(f"blk.{index}.ple_", {"key": (wide, ngrams.width), "value": (decoder.hidden, ngrams.width)}, arrays)


def _hybrid(name: str, decoder: Decoder) -> Architecture:
    """What the families share: delta nets, gated attention, and experts beside a shared one."""
    mixers = [layer.mixer for layer in decoder.layers]
    attentions = [mixer.attention if isinstance(mixer, IndexedAttention) else mixer for mixer in mixers]
    attention = next((mixer.heads for mixer in attentions if isinstance(mixer, Attention)), None)
    delta = next((mixer.heads for mixer in mixers if isinstance(mixer, DeltaNet)), None)
    if attention is None or delta is None:
        raise ValueError(f"{LLAMA_CPP} is given only models with both full_attention and linear_attention layers")
    if delta.key_size != delta.value_size:
        raise ValueError(
            f"{LLAMA_CPP} needs linear_key_head_dim and linear_value_head_dim to be equal;"
            f" the config gives {delta.key_size} and {delta.value_size}"
        )
    hidden, mlp, pairs = decoder.hidden, decoder.sparse_mlps[0], len(attention.rope.frequencies)
    values = delta.value_heads * delta.value_size
    assert mlp.shared is not None
    metadata: dict[str, Value] = {
        "block_count": len(decoder.layers),
        "context_length": 2**18,
        "embedding_length": hidden,
        "vocab_size": decoder.vocabulary,
        "attention.head_count": attention.count,
        "attention.head_count_kv": attention.kv_heads,
        "attention.key_length": attention.size,
        "attention.value_length": attention.size,
        "attention.layer_norm_rms_epsilon": float(delta.epsilon),
        "attention.recurrent_layers": [int(isinstance(mixer, DeltaNet)) for mixer in mixers],
        "rope.dimension_count": 2 * pairs,
        "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
        "ssm.conv_kernel": delta.taps,
        "ssm.group_count": delta.key_heads,
        "ssm.time_step_rank": delta.value_heads,
        "ssm.state_size": delta.key_size,
        "ssm.inner_size": values,
        "expert_count": mlp.experts,
        "expert_used_count": mlp.routing.top_k,
        "expert_feed_forward_length": mlp.width,
        "expert_shared_feed_forward_length": mlp.shared.width,
    }
    of_delta_net: _Shapes = {
        "attn_qkv": (delta.channels, hidden),
        "attn_gate": (values, hidden),
        "ssm_alpha": (delta.value_heads, hidden),
        "ssm_beta": (delta.value_heads, hidden),
        "ssm_out": (hidden, values),
    }
    delta_arrays = {
        "ssm_conv1d.weight": np.full((delta.channels, delta.taps), 1 / delta.taps),
        "ssm_a": np.full(delta.value_heads, -0.5),
        "ssm_dt.bias": np.zeros(delta.value_heads),
        "ssm_norm.weight": np.ones(delta.value_size),
    }
    of_attention: _Shapes = {f"attn_{part}": (rows, hidden) for part, rows in zip("qkv", attention.widths, strict=True)}
    of_attention["attn_output"] = hidden, attention.count * attention.size
    attention_arrays = {f"attn_{part}_norm.weight": np.ones(attention.size) for part in "qk"}
    of_mlp: _Shapes = {"ffn_gate_inp_shexp": (hidden,)}
    for suffix, outer, width in ("shexp", (), mlp.shared.width), ("exps", (mlp.experts,), mlp.width):
        of_mlp |= {f"ffn_{part}_{suffix}": (*outer, width, hidden) for part in ("gate", "up")}
        of_mlp[f"ffn_down_{suffix}"] = *outer, hidden, width

    model = Architecture(name, metadata, {"output.weight": (decoder.vocabulary, hidden)}, {})
    for layer, mixer in enumerate(mixers):
        own, arrays = (of_delta_net, delta_arrays) if isinstance(mixer, DeltaNet) else (of_attention, attention_arrays)
        model.add(f"blk.{layer}.", own | of_mlp, arrays)
    return model
