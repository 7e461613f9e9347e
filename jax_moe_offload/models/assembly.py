"""Builds blocks from the config keys that families have in common. A family passes what is its own."""

import math
from collections.abc import Callable
from typing import Any

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models.blocks.attention import Attention
from jax_moe_offload.models.blocks.connections import PreNorm
from jax_moe_offload.models.blocks.delta_net import DeltaNet
from jax_moe_offload.models.blocks.dense_mlp import DenseMlp
from jax_moe_offload.models.blocks.interface import Mixer
from jax_moe_offload.models.blocks.latent_attention import LatentAttention
from jax_moe_offload.models.blocks.norm import RmsNorm
from jax_moe_offload.models.blocks.rope import rope_from_config, yarn_gain
from jax_moe_offload.models.blocks.sparse_mlp import SparseMlp
from jax_moe_offload.models.decoder import MAX_LAYERS, Decoder, FinalNorm
from jax_moe_offload.models.layer import Layer
from jax_moe_offload.models.weights import Weight
from jax_moe_offload.ops.attention import Softmax
from jax_moe_offload.ops.delta_heads import DeltaHeads
from jax_moe_offload.ops.latent import LatentHeads
from jax_moe_offload.ops.qkv import Heads
from jax_moe_offload.ops.router import Routing
from jax_moe_offload.store.shape import MOST_EXPERTS

MAX_HEAD_SIZE = 4096

Blocks = tuple[Mixer, SparseMlp | DenseMlp]


def layer_count(config: Config) -> int:
    return config.integer("num_hidden_layers", most=MAX_LAYERS)


def decoder(
    config: Config,
    blocks: Callable[[int, str], Blocks],
    *,
    norm_offset: float = 0.0,
    residual_scale: float = 1.0,
    **options: Any,
) -> Decoder:
    """Pre-norm layers. `blocks` gets a layer's index and the prefix of its tensors. `options` are `Decoder`'s."""
    config.choice("hidden_act", ("silu",), "silu")

    def norm(name: str) -> RmsNorm:
        return RmsNorm(name, config.integer("hidden_size"), config.number("rms_norm_eps"), norm_offset)

    def layer(index: int, name: str) -> Layer:
        (mixer, mlp), norms = blocks(index, name), (f"{name}.input_layernorm", f"{name}.post_attention_layernorm")
        before_mixer, before_mlp = (PreNorm(norm(tensor), residual_scale) for tensor in norms)
        return Layer(before_mixer, mixer, before_mlp, mlp)

    return stack(config, layer, norm("model.norm"), **options)


def stack(
    config: Config,
    layer: Callable[[int, str], Layer],
    norm: FinalNorm,
    count: int | None = None,
    **options: Any,
) -> Decoder:
    """`decoder` for layers of any kind, which get their indices in the pool here."""
    _check_rope_sections(config)
    layers, pool_layers = [], 0
    for index in range(count or layer_count(config)):
        layers.append(layer(index, f"model.layers.{index}").at(pool_layers))
        pool_layers += isinstance(layers[-1].mlp, SparseMlp)
    if not pool_layers:
        raise config.error("num_hidden_layers", "enough to include a layer with experts, and these are all dense")
    sizes, tied = (config.integer("vocab_size"), config.integer("hidden_size")), config.flag("tie_word_embeddings")
    return Decoder(*sizes, tuple(layers), norm, tied, trained_context=_trained_context(config), **options)


def attention(
    config: Config,
    layer: str,
    *,
    qkv_bias: bool = False,
    out_bias: bool = False,
    qk_norm: str | None = None,
    norm_offset: float = 0.0,
    partial_rope: bool = False,
    scale: float | None = None,
    window: int | None = None,
    sinks: Weight | None = None,
    **options: Any,
) -> Attention:
    """`qk_norm` is over each "head" or the whole "projection". `options` are those of `Heads`."""
    name, hidden, count = f"{layer}.self_attn", config.integer("hidden_size"), config.integer("num_attention_heads")
    kv_heads = config.optional_integer("num_key_value_heads") or count
    size = config.integer("head_dim", hidden // count, most=MAX_HEAD_SIZE)
    if not partial_rope:
        config.require("partial_rotary_factor", 1)
    rotated = config.number("partial_rotary_factor", 1, most=1)
    rope = rope_from_config(config, int(size * rotated))
    heads = Heads(count, kv_heads, size, rope, config.number("rms_norm_eps"), norm_offset, **options)
    softmax = Softmax(kv_heads, heads.value_size, scale or size**-0.5, window)
    return Attention(name, hidden, heads, softmax, qkv_bias, out_bias, qk_norm, sinks)


def with_own_rope(config: Config, window: int | None, rotated: float) -> Config:
    """The config with the RoPE of one kind of layer, sliding or full. `rotated` is the usual partial_rotary_factor."""
    if config.section("rope_scaling"):
        raise config.error("rope_scaling", "merged into rope_parameters, which has a section for each kind of layer")
    own = config.part("rope_parameters").part("sliding_attention" if window else "full_attention")
    usual = {"rope_parameters": {}, "rope_type": "default", "partial_rotary_factor": rotated}
    given = {key: own.value(key) for key in own.names()} | {"rope_theta": own.number("rope_theta")}
    return config.with_values(usual).with_values(given)


def latent_attention(config: Config, layer: str, **options: Any) -> LatentAttention:
    """`options` are those of `LatentHeads`."""
    heads, plain_size = config.integer("num_attention_heads"), config.integer("qk_nope_head_dim")
    rotated_size = config.integer("qk_rope_head_dim", most=MAX_HEAD_SIZE)
    if rotated_size % 2:
        raise config.error("qk_rope_head_dim", "even")
    config.require("num_key_value_heads", heads)
    config.require("partial_rotary_factor", 1)
    gain = yarn_gain(config, "mscale_all_dim")
    return LatentAttention(
        f"{layer}.self_attn",
        hidden=config.integer("hidden_size"),
        heads=LatentHeads(
            heads,
            rank=config.integer("kv_lora_rank"),
            plain_size=plain_size,
            rotated_size=rotated_size,
            value_size=config.integer("v_head_dim"),
            rope=rope_from_config(config, rotated_size),
            interleaved=config.flag("rope_interleave", True),
            **options,
        ),
        query_rank=config.optional_integer("q_lora_rank"),
        scale=gain * gain * (plain_size + rotated_size) ** -0.5,
        bias=config.flag("attention_bias"),
    )


def gated_attention(config: Config, layer: str) -> Attention:
    """Qwen3.5's attention. For text, every section of its multimodal RoPE has the same position, as in plain RoPE."""
    bias = config.flag("attention_bias")
    return attention(
        config, layer, qkv_bias=bias, out_bias=bias, qk_norm="head", norm_offset=1, partial_rope=True, gated=True
    )


def delta_net(config: Config, layer: str, gate: str = "silu") -> DeltaNet:
    heads = DeltaHeads(
        key_heads=config.integer("linear_num_key_heads"),
        value_heads=config.integer("linear_num_value_heads"),
        key_size=config.integer("linear_key_head_dim"),
        value_size=config.integer("linear_value_head_dim"),
        taps=config.integer("linear_conv_kernel_dim"),
        epsilon=config.number("rms_norm_eps"),
        gate=gate,
    )
    return DeltaNet(f"{layer}.linear_attn", config.integer("hidden_size"), heads)


def linear_layers(config: Config, *other_kinds: str) -> list[bool]:
    """Whether each layer is a delta net. `other_kinds` are further names for the rest."""
    interval = config.integer("full_attention_interval")
    usual = ["linear_attention" if (index + 1) % interval else "full_attention" for index in range(layer_count(config))]
    kinds = config.choices("layer_types", ("linear_attention", "full_attention", *other_kinds), usual)
    return [kind == "linear_attention" for kind in kinds]


def windows(config: Config, window: int | None, sliding: Callable[[int], bool]) -> list[int | None]:
    """Each layer's window. `sliding` tells which layers have one where the config has no `layer_types`."""
    usual = ["sliding_attention" if sliding(index) else "full_attention" for index in range(layer_count(config))]
    kinds = config.choices("layer_types", ("sliding_attention", "full_attention"), usual)
    if window is None and "sliding_attention" in kinds:
        raise config.error("sliding_window", "above 0 and switched on, as some layers are sliding_attention")
    return [window if kind == "sliding_attention" else None for kind in kinds]


def dense_layers(config: Config, dense: Callable[[int], bool]) -> list[bool]:
    """Whether each layer lacks experts. `dense` tells that where the config has no `mlp_layer_types`."""
    usual = ["dense" if dense(index) else "sparse" for index in range(layer_count(config))]
    return [kind == "dense" for kind in config.choices("mlp_layer_types", ("dense", "sparse"), usual)]


def check_time_steps(config: Config) -> None:
    """Refuses a limit on Mamba's time steps, which no published model has."""
    if config.value("time_step_limit") not in (None, [0, math.inf], [0, {"__float__": "Infinity"}]):
        raise config.error("time_step_limit", "from 0 to Infinity")


def routing(config: Config, **options: Any) -> Routing:
    """`options` are those of `Routing`."""
    return Routing(config.integer("num_experts_per_tok", most=_experts(config)), **options)


def grouped_routing(config: Config, **options: Any) -> Routing:
    experts = _experts(config)
    if experts % (groups := config.integer("n_group", most=experts)):
        raise config.error("n_group", f"a divisor of the {experts} experts")
    top_groups = config.integer("topk_group", most=groups)
    top_k = config.integer("num_experts_per_tok", most=experts // groups * top_groups)
    return Routing(top_k, groups=groups, top_groups=top_groups, **options)


def sigmoid_routing(config: Config) -> Routing:
    """DeepSeek-V3's routing: sigmoid scores, and experts from the best groups."""
    for key, value in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc"), ("moe_layer_freq", 1)):
        config.require(key, value)
    renormalize, scale = config.flag("norm_topk_prob", True), config.number("routed_scaling_factor")
    return grouped_routing(config, scoring="sigmoid", renormalize=renormalize, scale=scale)


def choice_bias(config: Config, module: str) -> Weight:
    return Weight.named(f"{module}.e_score_correction_bias", _experts(config), float32=True, frozen=True)


def dense_mlp(config: Config, name: str, width: int) -> DenseMlp:
    return DenseMlp(name, config.integer("hidden_size"), width)


def sparse_mlp(config: Config, name: str, width: int, routing: Routing, **options: Any) -> SparseMlp:
    """`options` are those of `SparseMlp`. Its index in the pool is left for `stack` to set."""
    return SparseMlp(name, 0, config.integer("hidden_size"), _experts(config), width, routing, **options)


def gated_shared_mlp(config: Config, layer: str, routing: Routing) -> SparseMlp:
    """Experts beside a shared one, which has a sigmoid gate."""
    name, width = f"{layer}.mlp", config.integer("moe_intermediate_size")
    shared = dense_mlp(config, f"{name}.shared_expert", config.integer("shared_expert_intermediate_size"))
    return sparse_mlp(config, name, width, routing, shared=shared, shared_gate=f"{name}.shared_expert_gate")


def qwen_dense_mlp(config: Config, index: int, layer: str) -> DenseMlp | None:
    """The block of a layer that Qwen's keys leave without experts, or else None."""
    if index in config.integers("mlp_only_layers") or (index + 1) % config.integer("decoder_sparse_step", 1):
        return dense_mlp(config, f"{layer}.mlp", config.integer("intermediate_size"))
    return None


def leading_dense_mlp(config: Config, index: int, layer: str) -> DenseMlp | None:
    """The block of a layer that DeepSeek's key leaves without experts, or else None."""
    if index < config.integer("first_k_dense_replace", least=0):
        return dense_mlp(config, f"{layer}.mlp", config.integer("intermediate_size"))
    return None


def shared_mlp(config: Config, layer: str, routing: Routing, **options: Any) -> SparseMlp:
    """Experts beside shared ones that have no gate. `options` are those of `SparseMlp`."""
    name, width = f"{layer}.mlp", config.integer("moe_intermediate_size")
    count = config.optional_integer("n_shared_experts")
    shared = dense_mlp(config, f"{name}.shared_experts", count * width) if count else None
    return sparse_mlp(config, name, width, routing, shared=shared, **options)


def sigmoid_mlp(config: Config, layer: str) -> SparseMlp:
    return shared_mlp(config, layer, sigmoid_routing(config), choice_bias=choice_bias(config, f"{layer}.mlp.gate"))


def deepseek_mlp(config: Config, index: int, layer: str) -> SparseMlp | DenseMlp:
    """Dense layers first, and then experts chosen by sigmoids and groups."""
    return leading_dense_mlp(config, index, layer) or sigmoid_mlp(config, layer)


def _check_rope_sections(config: Config) -> None:
    """transformers ignores `rope_parameters` beside a `rope_scaling`. Refuses a config that would lose a setting so."""
    scaling, dropped = config.section("rope_scaling"), config.section("rope_parameters")
    for key, usual in (("rope_theta", 10_000), ("partial_rotary_factor", 1)):
        if scaling and key not in scaling and dropped.get(key) not in (None, config.number(key, usual)):
            raise config.error("rope_scaling", f"merged into rope_parameters, whose {key} it would discard")


def _trained_context(config: Config) -> int | None:
    """People switch YaRN on without raising `max_position_embeddings`, so its factor counts too."""
    stated = config.integer("max_position_embeddings", 0, least=0, most=2**31)
    if not stated:
        return None
    if config.choice("rope_type", ("default", "yarn"), "default") == "default":
        return stated
    original = config.integer("original_max_position_embeddings", stated)
    return max(stated, round(min(original * config.number("factor", 1), 2**31)))


def _experts(config: Config) -> int:
    return config.integer("num_experts", most=MOST_EXPERTS)
