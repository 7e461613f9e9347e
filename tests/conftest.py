import collections
import gc
import os
import shutil
import signal
import tempfile

# Set before JAX starts: subprocesses and torch share the card with these tests, and CPU devices stand in for a mesh.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

# The references are small, and on a busy machine BLAS threads make them many times slower.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# On a GPU, transformers would otherwise replace its reference code with kernels from the Hub.
os.environ.setdefault("USE_HUB_KERNELS", "0")

# Compiled programs last for one run, in which the tests and their subprocesses share them. Each of pytest's workers has
# a folder of its own, since JAX may read an entry that another process is still writing. Downloads stay where they are.
os.environ.setdefault("HF_HOME", os.path.expanduser(f"{os.environ.get('XDG_CACHE_HOME', '~/.cache')}/huggingface"))
CACHE = os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="jax-moe-offload-tests-")
os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")

import jax
import numpy as np
import pytest
from support.llama_cpp_converter import converter

from jax_moe_offload import ExpertPool, native
from jax_moe_offload.native.runtime import Runtime

# A shell starts background jobs with Ctrl-C ignored, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """A file runs in one worker, so the slowest go first: those with real weights, and then the longest."""
    counts = collections.Counter(item.path for item in items)
    real = {item.path for item in items if item.get_closest_marker("checkpoint")}
    items.sort(key=lambda item: (item.path not in real, -counts[item.path], item.path))


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks all that torch, transformers and JAX have imported.


def pytest_unconfigure():
    shutil.rmtree(CACHE, ignore_errors=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Runs the test on each backend, as JAX's default device, with implicit rank promotion forbidden."""
    device = jax.devices(request.param)[0]
    with jax.default_device(device), jax.numpy_rank_promotion("raise"):
        yield device


@pytest.fixture
def faults(device, monkeypatch):
    """Switches on a backend that fails on demand, for the pools that the test makes."""
    faults, real = native.core.Faults(), native.backend_for
    monkeypatch.setattr(native, "backend_for", lambda device: faults.wrap(real(device)))
    yield faults
    faults.hold_copies = faults.hold_workers = faults.hold_reads = False


@pytest.fixture
def runtime(device):
    """For dense operations. Its pool holds one expert that nothing calls."""
    with ExpertPool(resident=1.0, device=device) as pool:
        pool.add_layer(*np.zeros((3, 1, 8, 8), np.float32), layout="out_in")
        yield Runtime(native.is_gpu(device), pool.binding().owner.new_handle(device))


@pytest.fixture(scope="session")
def convert():
    with converter() as convert:
        yield convert
