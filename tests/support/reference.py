"""Random experts, and the plain float64 answer that every route and backend is held to."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType

import jax_moe_offload as jmo

ROUTES = ["auto", "cpu", "upload", "numpy"]
NATIVE_ROUTES = ROUTES[:3]
HOSTS = ["all", "offloaded", "disk"]
DTYPES = ["float32", "bfloat16", "float16"]

ACTIVATIONS = {
    "silu": lambda g, u: g / (1 + np.exp(-g)) * u,
    "gelu": lambda g, u: 0.5 * g * (1 + np.tanh(np.sqrt(2 / np.pi) * (g + 0.044715 * g**3))) * u,
    "clamped_silu": lambda g, u: (np.clip(u, -7, 7) + 1) * np.minimum(g, 7) / (1 + np.exp(-1.702 * np.minimum(g, 7))),
}
OTHER_ACTIVATIONS = {
    "relu": lambda g, u: np.maximum(g, 0) * u,
    "relu2": lambda g, u: np.maximum(g, 0) ** 2 * u,
    "gelu_exact": lambda g, u: g * (1 + np.vectorize(math.erf, otypes=[float])(g / np.sqrt(2))) / 2 * u,
}
SOFT_CAPPED = {
    jmo.Activation(function="soft_capped", caps=(0.5, 2)): lambda g, u: (
        np.tanh(2 * g) / (1 + np.exp(-g)) * np.tanh(u / 2)
    )
}


@dataclasses.dataclass
class Layer:
    gate: np.ndarray | None
    up: np.ndarray
    down: np.ndarray
    biases: dict = dataclasses.field(default_factory=dict)
    activation: str = "silu"

    def add_to(self, pool, **options):
        return pool.add_layer(
            self.gate, self.up, self.down, layout="out_in", activation=self.activation, **self.biases, **options
        )

    def __call__(self, x, ids, weights):
        x, ids = np.asarray(x).astype(np.float64), np.asarray(ids)
        y = np.zeros_like(x)
        for e in range(len(self.up)):
            bias = {name: value[e].astype(np.float64) for name, value in self.biases.items()}
            tokens = (ids == e).any(axis=-1)
            sides = [x[tokens] @ self.up[e].astype(np.float64).T + bias.get("up_bias", 0), 1]
            if self.gate is not None:
                sides = [x[tokens] @ self.gate[e].astype(np.float64).T + bias.get("gate_bias", 0), sides[0]]
            hidden = (ACTIVATIONS | OTHER_ACTIVATIONS | SOFT_CAPPED)[self.activation](*sides)
            out = hidden @ self.down[e].astype(np.float64).T + bias.get("down_bias", 0)
            y[tokens] += np.where(ids == e, np.asarray(weights, np.float64), 0).sum(axis=-1)[tokens][:, None] * out
        return y

    def inputs(self, rng, tokens, top_k, dtype=None):
        experts, _, hidden = self.up.shape
        x = rng.standard_normal((tokens, hidden)).astype(jnp.dtype(dtype or self.up.dtype))
        ids = np.argsort(rng.random((tokens, experts)), axis=1)[:, :top_k].astype(np.int32)
        return x, ids, rng.uniform(0.1, 1, (tokens, top_k)).astype(np.float32)


def random_layer(rng, experts=8, hidden=128, width=64, dtype="float32", biases=False, activation="silu", gated=True):
    def draw(*shape, scale):
        return (rng.standard_normal(shape, np.float32) * scale).astype(jnp.dtype(dtype))

    spread = 5 if activation == "clamped_silu" else 1  # so that the clamps are reached
    gate, up = (draw(experts, width, hidden, scale=spread * hidden**-0.5) for _ in range(2))
    sizes = {"gate_bias": width, "up_bias": width, "down_bias": hidden} if biases else {}
    vectors = {name: draw(experts, size, scale=0.5) for name, size in sizes.items()}
    if not gated:
        gate, vectors = None, {name: vector for name, vector in vectors.items() if name != "gate_bias"}
    return Layer(gate, up, draw(experts, hidden, width, scale=width**-0.5), vectors, activation)


def pool_of(layers, /, **options):
    pool = jmo.ExpertPool(**{"threads": 2, **options})
    for layer in layers:
        layer.add_to(pool)
    return pool


def assert_close(y, expected):
    """Within a few roundings of y's dtype, relative to the largest value of each token."""
    tolerance = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.2e-2}[y.dtype.name]
    error = np.abs(np.asarray(y).astype(np.float64) - expected)
    assert y.shape == expected.shape
    assert np.all(error <= tolerance * np.abs(expected).max(axis=-1, keepdims=True)), np.max(error)


def assert_same_bits(a, b):
    assert a.dtype == b.dtype
    np.testing.assert_array_equal(*(np.ascontiguousarray(v).view(f"u{a.dtype.itemsize}") for v in (a, b)))


class Churn:
    """A policy that swaps at random on every step, across layers."""

    def __init__(self, moves=3, seed=0):
        self.moves, self.rng = moves, np.random.default_rng(seed)

    def reset(self, layers, experts, scores):
        self.shape = layers, experts

    def observe(self, usage):
        pass

    def scores(self):
        return np.zeros(self.shape)

    def propose(self, resident, busy, limit):
        sides = [self.rng.permutation(np.flatnonzero(side & ~busy)) for side in (~resident, resident)]
        count = min(self.moves, limit, *map(len, sides))
        return np.stack([side[:count] for side in sides], axis=1)


def central_differences(layer, x, ids, weights, dy, step=1e-6):
    """Of sum(dy * layer(...)), in float64. Tokens are independent, so one pass moves a column of them all."""

    def along(values, call):
        def slope(column):
            shift = step * (np.arange(values.shape[1]) == column)
            return ((call(values + shift) - call(values - shift)) * dy).sum(axis=1) / (2 * step)

        return np.stack([slope(column) for column in range(values.shape[1])], axis=1)

    x, weights, dy = (np.asarray(a).astype(np.float64) for a in (x, weights, dy))
    return along(x, lambda x: layer(x, ids, weights)), along(weights, lambda weights: layer(x, ids, weights))


def assert_same_gradients(found, wanted):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert_close(np.asarray(ours).reshape(1, -1), np.asarray(theirs, np.float64).reshape(1, -1))


def mesh_of(device, shape, types=AxisType.Auto):
    """Axes shrink to one where there are too few devices."""
    devices = jax.devices(device.platform)
    shape = shape if math.prod(shape) <= len(devices) else (1,) * len(shape)
    names, types = ("data", "expert")[-len(shape) :], types if isinstance(types, tuple) else (types,) * len(shape)
    return jax.sharding.Mesh(np.reshape(devices[: math.prod(shape)], shape), names, axis_types=types)
