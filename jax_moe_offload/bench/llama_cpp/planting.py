"""Makes routers and embeddings with which an unchanged engine routes token `t` as row `t` of a trace does.

The routers are random, and each embedding is solved for its choices in all layers at once. The embeddings are so large
that the layers barely move the residual stream, so every router sees the embedding.
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.bench.llama_cpp import run_program

_EMBEDDING_RMS = 4096.0
_DRIFT_RMS = 64.0  # More than the layers add to the residual stream. The agreement is measured with this much noise.
_CHOSEN_SCORE, _OTHER_SCORE = 1.0, 0.75  # the least and the most that the solver aims for
_STEPS, _MOMENTUM = 600, 0.98
_CHUNK_TOKENS = 2048


class Planted(NamedTuple):
    routers: np.ndarray  # [layers, experts, hidden]
    embeddings: np.ndarray  # [tokens, hidden]
    agreement: float  # the share of the routers' choices that are the trace's
    gpu: bool  # whether JAX has one


def plant(choices: np.ndarray, experts: int, hidden: int) -> Planted:
    """choices: `[tokens, layers, top_k]`."""
    tokens, layers, _ = choices.shape
    random = np.random.default_rng(0)
    routers = random.standard_normal((layers, experts, hidden), np.float32) * hidden**-0.5
    routers = routers.astype(jnp.bfloat16).astype(np.float32)  # Some files keep them in that type.
    chunks = -(-tokens // _CHUNK_TOKENS)
    rows = np.arange(chunks * -(-tokens // chunks)) % tokens  # Equal chunks share one program.
    on_device, embeddings, followed = jnp.asarray(routers), [], []
    for chunk in np.split(choices[rows], chunks):
        chosen = np.zeros((len(chunk), layers, experts), bool)
        np.put_along_axis(chosen, chunk.astype(np.intp), True, axis=2)
        drift = _DRIFT_RMS * random.standard_normal((len(chunk), hidden), np.float32)
        solved, scores = map(np.asarray, _solve(on_device, chosen, drift))
        picked = np.argpartition(scores, -chunk.shape[2], axis=2)[..., -chunk.shape[2] :]
        embeddings.append(solved)
        followed.append(np.take_along_axis(chosen, picked, axis=2))
    agreement = float(np.concatenate(followed)[:tokens].mean())
    return Planted(routers, np.concatenate(embeddings)[:tokens], agreement, jax.default_backend() == "gpu")


def plant_in_subprocess(choices: np.ndarray, experts: int, hidden: int) -> Planted:
    """JAX keeps the GPU's memory until its process ends, and llama.cpp needs that memory next."""
    # Autotuning would take longer than the solve.
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_FLAGS": flags.strip()}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)  # so that it imports this copy of the package
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "arrays.npz")
        np.savez(path, choices=choices, experts=experts, hidden=hidden)
        run_program("planting the routing", [sys.executable, "-m", __name__, str(path)], environment)
        with np.load(path) as saved:
            return Planted(saved["routers"], saved["embeddings"], float(saved["agreement"]), bool(saved["gpu"]))


@jax.jit
def _solve(routers: jax.Array, chosen: jax.Array, drift: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Nesterov's descent on the squared hinge loss. Returns the embeddings, and the routers' scores after `drift`."""
    matrix, wanted = routers.reshape(-1, routers.shape[-1]), chosen.reshape(len(chosen), -1)
    rate = (1 + (matrix.shape[0] / matrix.shape[1]) ** 0.5) ** -2  # 1 / the largest eigenvalue of a random Gram matrix

    def step(_: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        x, velocity = state
        scores = (x + _MOMENTUM * velocity) @ matrix.T
        errors = jnp.where(wanted, jnp.minimum(scores - _CHOSEN_SCORE, 0), jnp.maximum(scores - _OTHER_SCORE, 0))
        velocity = _MOMENTUM * velocity - rate * (errors @ matrix)
        return x + velocity, velocity

    x, _ = jax.lax.fori_loop(0, _STEPS, step, (jnp.zeros_like(drift), jnp.zeros_like(drift)))
    x *= _EMBEDDING_RMS * jax.lax.rsqrt(jnp.mean(x * x, axis=1, keepdims=True))
    return x, ((x + drift) @ matrix.T).reshape(chosen.shape)


if __name__ == "__main__":
    with np.load(sys.argv[1]) as given:
        planted = plant(given["choices"], int(given["experts"]), int(given["hidden"]))
    np.savez(sys.argv[1], **planted._asdict())
