"""What the tests of operations share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_moe_offload.native.runtime import Runtime

DTYPES = ["float32", "bfloat16", "float16"]
on_gpu = pytest.mark.parametrize("device", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)


def normal(rng, *shape, dtype="float32"):
    return rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))


def exact(array):
    return np.asarray(array).astype(np.float64)


def run(runtime, function, *arrays):
    """`function(runtime, *arrays)` as one program."""
    return jax.jit(lambda handle, *arrays: function(Runtime(runtime.gpu, handle), *arrays))(runtime.handle, *arrays)
