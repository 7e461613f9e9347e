"""The mixtures of types in published GGUFs. A test holds each to its file's size, to the byte."""

import random
from collections.abc import Sequence

from jax_moe_offload.stand_ins.mixture import Mixture

# Flash-Next's layers. The 35B has the first 40.
_LAYERS = range(48)
_DELTA_NETS = [layer for layer in _LAYERS if layer % 4 != 3]
_ATTENTION = _LAYERS[3::4]

_INDEXER = dict.fromkeys(("indexer.q_proj", "indexer.k_proj"), "bfloat16")
_SMALL = "ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_alpha", "ssm_beta", "hc_attn_inject", "hc_ffn_inject"
_UNSLOTH = _INDEXER | dict.fromkeys(_SMALL, "float32") | {"output": "q6_k", "per_layer_token_embd": "iq4_nl"}
_ISTA = {"ple_conv1d": "float16", "per_layer_token_embd": "iq4_nl"}

_ByLayer = dict[int, str]


def _mostly(usual: str, **others: Sequence[int]) -> _ByLayer:
    return dict.fromkeys(_LAYERS, usual) | {layer: packing for packing, layers in others.items() for layer in layers}


def _dealt(layers: Sequence[int], **counts: int) -> _ByLayer:
    """For a tensor of which only the number of layers in each type is known. They get the types in a fixed shuffle."""
    packings = [packing for packing, count in counts.items() for _ in range(count)]
    draws = random.Random(str(counts))
    return dict(zip(sorted(layers, key=lambda _: draws.random()), packings, strict=True))


def _experts(gate_and_up: str | _ByLayer, down: str | _ByLayer) -> dict[str, str | _ByLayer]:
    return {"ffn_gate_exps": gate_and_up, "ffn_up_exps": gate_and_up, "ffn_down_exps": down}


_DS4_HALVES = (
    *("token_embd", "output_hc_fn", "hc_attn_fn", "hc_ffn_fn", "ffn_gate_inp", "indexer.attn_q_b", "indexer.proj"),
    *(f"{owner}_compressor_{part}" for owner in ("attn", "indexer") for part in ("kv", "gate", "ape")),
)

MIXTURES = {
    # unsloth/Qwen3.6-35B-A3B-GGUF
    "qwen3.5-35b-a3b:UD-Q4_K_M": Mixture("q8_0", {**_UNSLOTH, **_experts("q4_k", _mostly("q5_k", q6_k=(34, 38, 39)))}),
    "qwen3.5-35b-a3b:UD-IQ3_XXS": Mixture(
        "q6_k", {**_UNSLOTH, **_experts("iq2_s", _mostly("iq3_xxs", iq4_xs=(34, 38, 39)))}
    ),
    # unsloth/Qwen3.8-Flash-Next-GGUF
    "qwen3.8-flash-next:UD-IQ4_XS": Mixture(
        "q8_0", {**_UNSLOTH, **_experts(_mostly("iq3_s", iq4_xs=(2,)), _mostly("iq4_nl", q8_0=(2, 4, 30, 46, 47)))}
    ),
    # ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF
    "qwen3.8-flash-next:IQ3_S": Mixture(
        "bfloat16",
        {
            **_ISTA,
            **_experts(
                _mostly(
                    "iq2_s",
                    iq3_xxs=(0, 7, 12, 14, 16, 18, 20, 22, 30, 31, 33, 37, 38, 41, 42, 43, 46),
                    iq3_s=(17, 21, 25, 27, 28, 29, 35, 40, 44, 45),
                    iq4_xs=(47,),
                ),
                _mostly("iq4_nl", q2_0=(1, 8, 10, 12, 13, 20, 21, 30, 36)),
            ),
            "token_embd": "iq4_xs",
            "output": "q6_k",
            "attn_qkv": _dealt(_DELTA_NETS, q6_k=22, q5_k=10, q4_k=2, iq4_xs=2),
            "attn_gate": _dealt(_DELTA_NETS, q6_k=14, q5_k=4, q4_k=10, iq4_xs=8),
            "ssm_out": _dealt(_DELTA_NETS, q6_k=29, q5_k=4, q4_k=3),
            "attn_q": _dealt(_ATTENTION, q6_k=5, q5_k=3, q4_k=1, iq4_xs=3),
            "attn_k": _dealt(_ATTENTION, q6_k=11, iq4_xs=1),
            "attn_v": _dealt(_ATTENTION, q6_k=10, q5_k=2),
            "attn_output": _dealt(_ATTENTION, q6_k=11, q4_k=1),
            "ffn_gate_shexp": _dealt(_LAYERS, q6_k=13, q5_k=4, q4_k=16, iq4_xs=15),
            "ffn_up_shexp": _dealt(_LAYERS, q6_k=13, q5_k=8, q4_k=14, iq4_xs=13),
            "ffn_down_shexp": _dealt(_LAYERS, q8_0=1, iq4_nl=47),
        },
    ),
    "qwen3.8-flash-next:Q2_0": Mixture(
        "bfloat16",
        {
            **_ISTA,
            **_experts("q2_0", "q2_0"),
            "token_embd": "q3_k",
            "output": "q5_k",
            "ple_key": "q2_0",
            "attn_qkv": _dealt(_DELTA_NETS, q4_k=4, iq4_xs=13, q3_k=18, q2_0=1),
            "attn_gate": _dealt(_DELTA_NETS, q4_k=3, iq4_xs=4, q3_k=25, q2_0=4),
            "ssm_out": _dealt(_DELTA_NETS, q6_k=2, q5_k=3, q4_k=11, iq4_xs=17, q3_k=3),
            "attn_q": _dealt(_ATTENTION, iq4_xs=4, q3_k=6, q2_0=2),
            "attn_k": _dealt(_ATTENTION, q6_k=1, q5_k=2, q4_k=2, iq4_xs=4, q3_k=3),
            "attn_v": _dealt(_ATTENTION, q6_k=3, q5_k=3, q4_k=2, iq4_xs=3, q3_k=1),
            "attn_output": _dealt(_ATTENTION, q6_k=4, q5_k=4, q4_k=4),
            "ffn_gate_shexp": _dealt(_LAYERS, q6_k=1, q5_k=1, q4_k=6, iq4_xs=6, q3_k=13, q2_0=21),
            "ffn_up_shexp": _dealt(_LAYERS, q6_k=1, q5_k=2, q4_k=6, iq4_xs=5, q3_k=21, q2_0=13),
            "ffn_down_shexp": _dealt(_LAYERS, q8_0=2, q5_0=7, q4_0=16, iq4_nl=7, q2_0=16),
        },
    ),
    # antirez/deepseek-v4-gguf, for ds4
    "deepseek-v4-flash:Q2": Mixture("q8_0", {**dict.fromkeys(_DS4_HALVES, "float16"), **_experts("iq2_xxs", "q2_k")}),
}
