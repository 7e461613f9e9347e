"""The portable route for misses: NumPy and BLAS in a host callback."""

import collections
import threading

import numpy as np

from jax_moe_offload.errors import PoolError
from jax_moe_offload.native import core
from jax_moe_offload.store import Expert, ExpertShape, read_expert
from jax_moe_offload.store.formats import Format

CACHE_BYTES = 512 << 20
_BLOCK = 32  # activations that share a scale in int8


class HostCallback:
    """Computes the choices that a layer call left to it. It must not call JAX, which can hang here."""

    def __init__(self, pool: core.Pool, shape: ExpertShape, activations: str) -> None:
        self._int8 = activations == "int8"
        self._pool = pool
        self._shape = shape
        self._capacity = CACHE_BYTES // (3 * 4 * shape.hidden * shape.width)  # three matrices of float32
        self._cache: collections.OrderedDict[int, Expert] = collections.OrderedDict()
        self._lock = threading.Lock()

    def __call__(
        self, missed: np.ndarray, layer: np.ndarray, x: np.ndarray, ids: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """x is [T, H]; ids, weights and the mask `missed` are [T, k]. Returns their share of y, in float32."""
        x, ids, weights, missed, layer = map(np.asarray, (x, ids, weights, missed, layer))
        y = np.zeros(x.shape, np.float32)
        gate_format, up_format, down_format = self._shape.formats_of(int(layer))
        try:
            for expert in np.unique(ids[missed]):
                chosen = missed & (ids == expert)
                tokens = np.flatnonzero(chosen.any(axis=1))
                matrices, biases = self._widened(int(layer) * self._shape.experts + int(expert))
                rows = x[tokens].astype(np.float32)
                up = self._input(rows, up_format) @ matrices[-2].T + biases[-2]
                gate = self._input(rows, gate_format) @ matrices[0].T + biases[0] if self._shape.gated else None
                output = self._input(self._shape.activation(gate, up), down_format) @ matrices[-1].T + biases[-1]
                weight = np.where(chosen[tokens], weights[tokens], 0).sum(axis=1, keepdims=True)
                y[tokens] += weight * output
        except PoolError as error:
            self._pool.fail(str(error))
            y[:] = np.nan
        return y

    def clear(self) -> None:
        with self._lock:
            self._cache.clear()

    def _input(self, rows: np.ndarray, format: Format) -> np.ndarray:
        """What the kernels would multiply a matrix of this format by."""
        return _in_int8(rows) if self._int8 and format.is_integer else rows

    def _widened(self, expert: int) -> Expert:
        """The expert in float32, from a cache. NumPy has no BLAS for 16-bit floats, and is far slower in them."""
        with self._lock:
            found = self._cache.pop(expert, None)
        if found is None:
            matrices, biases = read_expert(self._pool, self._shape, expert)
            found = Expert(tuple(m.astype(np.float32) for m in matrices), tuple(bias.copy() for bias in biases))
        with self._lock:
            self._cache[expert] = found
            if len(self._cache) > self._capacity:
                self._cache.popitem(last=False)
        return found


def _in_int8(rows: np.ndarray) -> np.ndarray:
    """The values that the kernels' int8 activations stand for."""
    blocks = np.pad(rows, ((0, 0), (0, -rows.shape[1] % _BLOCK))).reshape(len(rows), -1, _BLOCK)
    largest = np.maximum(np.abs(blocks).max(axis=-1, keepdims=True), np.float32(2**-100))
    with np.errstate(invalid="ignore"):
        rounded = np.rint(blocks * (127 / largest)) * (largest / 127)
    return rounded.reshape(len(rows), -1)[:, : rows.shape[1]]
