"""What the tests of operations share."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_moe_offload import ExpertPool
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops import ngrams

DTYPES = ["float32", "bfloat16", "float16"]
on_gpu = pytest.mark.parametrize("device", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)


def normal(rng, *shape, dtype="float32"):
    return rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))


def exact(array):
    return np.asarray(array).astype(np.float64)


def run(runtime, function, *arrays, gpu_options=None):
    """`function(runtime, *arrays)` as one program."""

    @functools.partial(jax.jit, compiler_options=gpu_options if runtime.gpu else None)
    def program(handle, *arrays):
        return function(Runtime(runtime.gpu, handle), *arrays)

    return program(runtime.handle, *arrays)


@contextlib.contextmanager
def stepping(table, dtype, device, **options):
    """Gives a function that looks ids up as a decode step does."""
    with ExpertPool(resident=1.0, device=device, **options) as pool:
        pool.add_layer(*np.zeros((3, 1, 8, 8), np.float32), layout="out_in")
        binding = pool.binding()
        handle, listed = binding.new_handle(), binding.list_tables([table])

        @jax.jit
        def step(handle, ids):
            return ngrams.ngram_rows(table, ids, jnp.dtype(dtype), Runtime(binding.gpu, handle, listed))

        assert "callback" not in step.lower(handle, np.zeros((16, 3), np.int32)).as_text()
        yield functools.partial(step, handle)
