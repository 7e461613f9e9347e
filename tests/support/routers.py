"""Routers in float64, and a stack of three small layers that is routed by them."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_moe_offload as jmo
from support.reference import random_layer

ROUTINGS = {
    "default": {},
    "softmax over all": {"renormalize": False},
    "sigmoid": {"scoring": "sigmoid"},
    "raw sigmoid, scaled": {"scoring": "sigmoid", "renormalize": False, "scale": 2.5},
    "groups": {"scoring": "sigmoid", "groups": 4, "top_groups": 2, "scale": 2.5},
    "softmax groups": {"groups": 4, "top_groups": 1},
    "groups of one": {"groups": 16, "top_groups": 5},
    "all groups": {"groups": 4, "top_groups": 4},
}


def route(logits, top_k, choice_bias=None, scoring="softmax", renormalize=True, scale=1.0, groups=1, top_groups=1):
    ids, weights = [], []
    for row in np.asarray(logits, np.float64):
        scores = np.exp(row) / np.exp(row).sum() if scoring == "softmax" else 1 / (1 + np.exp(-row))
        ranking = scores if choice_bias is None else scores + choice_bias
        runs = np.split(np.arange(len(row)), groups)
        runs.sort(key=lambda run: -np.sort(ranking[run])[-2:].sum())
        chosen = sorted(np.concatenate(runs[:top_groups]), key=lambda e: (-ranking[e], e))[:top_k]
        ids.append(chosen)
        weights.append(scale * scores[chosen] / (scores[chosen].sum() if renormalize else 1))
    return np.array(ids), np.array(weights)


def draw_router(rng, layer):
    experts, _, hidden = layer.gate.shape
    return (rng.standard_normal((experts, hidden)) * hidden**-0.5).astype(layer.gate.dtype)


def logits_of(x, router):
    return np.asarray(x).astype(np.float64) @ np.asarray(router).astype(np.float64).T


RNG = np.random.default_rng(0)
LAYERS = [random_layer(RNG, experts=16, hidden=64, width=32) for _ in range(3)]
ROUTERS = np.stack([draw_router(RNG, layer) for layer in LAYERS])
X = RNG.standard_normal((2, 3, 64), np.float32)


def expected(x, layer=0):
    rows = np.reshape(x, (-1, 64))
    return LAYERS[layer](rows, *route(logits_of(rows, ROUTERS[layer]), 2)).reshape(np.shape(x))


def expected_stack(x):
    for layer in range(3):
        x = x + expected(x, layer)
    return x


def stacked(pool):
    modules = [jmo.MoE(pool, layer, top_k=2, router=router) for layer, router in enumerate(ROUTERS)]
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *modules)
