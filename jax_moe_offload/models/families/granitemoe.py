"""IBM's Granite MoE: a plain decoder with multipliers on the embedding, the scores, the residuals and the logits."""

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.layers.router import Routing
from jax_moe_offload.models.blocks.attention import Attention
from jax_moe_offload.models.blocks.norm import RmsNorm
from jax_moe_offload.models.blocks.rope import Rope
from jax_moe_offload.models.blocks.sparse_mlp import SparseMlp
from jax_moe_offload.models.decoder import MAX_LAYERS, Decoder, Layer


def build(config: Config) -> Decoder:
    config.choice("hidden_act", ("silu",), "silu")
    hidden = config.integer("hidden_size", 4096)
    heads = config.integer("num_attention_heads", 32)
    experts = config.integer("num_experts", 8)
    epsilon = config.number("rms_norm_eps", 1e-6)

    def layer(index: int) -> Layer:
        name = f"model.layers.{index}"
        attention = Attention(
            f"{name}.self_attn",
            hidden=hidden,
            heads=heads,
            kv_heads=config.integer("num_key_value_heads", heads),
            head_size=config.integer("head_dim", hidden // heads),
            rope=Rope.from_config(config, default_theta=10_000),
            scale=config.number("attention_multiplier", 1),
            bias=config.flag("attention_bias", False),
        )
        mlp = SparseMlp(
            f"{name}.block_sparse_moe",
            router_name="router",
            layer=index,
            hidden=hidden,
            experts=experts,
            width=config.integer("intermediate_size", 11008),
            routing=Routing(config.integer("num_experts_per_tok", 2, most=experts)),
        )
        return Layer(
            mixer_norm=RmsNorm(f"{name}.input_layernorm", hidden, epsilon),
            mixer=attention,
            mlp_norm=RmsNorm(f"{name}.post_attention_layernorm", hidden, epsilon),
            mlp=mlp,
            residual_scale=config.number("residual_multiplier", 1),
        )

    return Decoder(
        vocabulary=config.integer("vocab_size", 32000),
        hidden=hidden,
        layers=tuple(map(layer, range(config.integer("num_hidden_layers", 32, most=MAX_LAYERS)))),
        norm=RmsNorm("model.norm", hidden, epsilon),
        tied=config.flag("tie_word_embeddings", False),
        embedding_scale=config.number("embedding_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )
