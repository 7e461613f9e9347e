"""Compiles the engine's programs in parallel."""

import collections
import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax._src.interpreters import pxla

from jax_moe_offload.models import Progress
from jax_moe_offload.native import is_gpu
from jax_moe_offload.native.machine import usable_cores
from jax_moe_offload.ops.fusion import fuse

# XLA would spend most of its time, and gigabytes, on timing kernels. And each start could choose others, which round
# differently. cuBLAS picks its own by the shapes alone.
GPU_OPTIONS: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
_GRAPH_OPTIONS = {
    "xla_gpu_graph_min_graph_size": 1,  # A whole step may be one custom call.
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
    "xla_gpu_enable_dynamic_slice_fusion": False,  # A custom call that is fused with a slice would split the graph.
}
# For a program whose buffers change at every call, since XLA would have to update its CUDA graph every time.
_NO_GRAPH_OPTIONS = {"xla_gpu_graph_min_graph_size": 2**30}

_SHORTEST_KEPT = "jax_persistent_cache_min_compile_time_secs"
_settings_lock = threading.Lock()


class Source(NamedTuple):
    """A function, and the shapes for which it is compiled."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    donated: tuple[int, ...] = ()
    weights: Any = None  # If given, its first argument. Its native operations are then fused.
    graph: bool = False  # Its buffers stay put, so it can replay as a CUDA graph.
    to_host: bool = False  # A GPU writes its results to pinned RAM.


class Program(NamedTuple):
    compiled: jax.stages.Compiled
    weights: tuple[Any, ...] = ()  # If its source has weights: one list, of those that it takes as arguments.
    kept: tuple[int, ...] = ()  # the indices of those among all the source's weights

    def with_weights(self, leaves: list[jax.Array]) -> "Program":
        """The same code on other values of its source's weights."""
        return self._replace(weights=([leaves[index] for index in self.kept],)) if self.weights else self

    def __call__(self, *arguments: Any) -> Any:
        return self.compiled(*self.weights, *arguments)


def compile_all(sources: Sequence[Source], sharding: jax.sharding.Sharding, progress: Progress) -> list[Program]:
    """Tracing holds the GIL and XLA does not, so this thread traces while others compile.

    Every array has this sharding: on one device, or whole on each of a mesh, which then all run the whole program.
    """
    gpu = any(map(is_gpu, sharding.device_set))
    progress("Compiling", 0, len(sources))
    threads, futures, programs = ThreadPoolExecutor(usable_cores(), "moe-compiler"), [], []
    locks: dict[Hashable, threading.Lock] = collections.defaultdict(threading.Lock)
    try:
        with _keeping_small_programs():
            for source in sources:
                lowered, *weights = _lower(source, sharding, gpu)
                options = GPU_OPTIONS | (_GRAPH_OPTIONS if source.graph else _NO_GRAPH_OPTIONS)
                lock = locks[source.function.__name__, *jax.tree.leaves(lowered.in_avals)]
                futures.append((submit(threads, _compile, lowered, options if gpu else None, lock), weights))
                progress("Compiling", sum(future.done() for future, _ in futures), len(sources))
            for future, weights in futures:
                programs.append(Program(future.result(), *weights))
                progress("Compiling", sum(future.done() for future, _ in futures), len(sources))
    finally:
        threads.shutdown(cancel_futures=True)
    return programs


def submit(threads: ThreadPoolExecutor, function: Callable[..., Any], *arguments: Any) -> Future:
    try:
        return threads.submit(function, *arguments)
    except RuntimeError:  # Once the main thread has ended, executors take no work, but others may still generate.
        future: Future = Future()
        future.set_result(function(*arguments))
        return future


def _compile(lowered: jax.stages.Lowered, options: dict[str, Any] | None, lock: threading.Lock) -> jax.stages.Compiled:
    """Programs that may be equal share `lock`. Otherwise one could read the other's entry on disk half written."""
    with lock:
        return lowered.compile(options)


def _lower(source: Source, sharding: jax.sharding.Sharding, gpu: bool) -> tuple[jax.stages.Lowered, Any, Any]:
    mesh = sharding.mesh if isinstance(sharding, jax.NamedSharding) else None
    function, weights, kept = (source.function, (), ()) if source.weights is None else _fused(source, mesh)
    if mesh is not None:
        # Without the inner `jit`, constants become operands of the map, and XLA crashes on one that is empty.
        function = jax.shard_map(jax.jit(function), mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    donated = [index + len(weights) for index in source.donated]
    results = sharding.with_memory_kind("pinned_host") if source.to_host and gpu else sharding
    jitted = jax.jit(function, in_shardings=sharding, out_shardings=results, donate_argnums=donated, keep_unused=True)
    traced = jitted.trace(*weights, *source.arguments)
    lowered = traced.lower()
    # With `keep_unused`, jax 0.11 caches the jaxpr under itself, so its compiled code would outlive the model.
    with contextlib.suppress(AttributeError):  # The cache is private, and other versions may lack it.
        pxla._dce_jaxpr.evict_weakref(traced.jaxpr)
    return lowered, weights, kept


def _fused(source: Source, mesh: Any) -> tuple[Callable[..., Any], tuple[list[jax.Array]], tuple[int, ...]]:
    """The source's function with its native operations fused, the weights that it still reads, and their indices.

    JAX would drop the unread weights too, but only after spending time on each at every call.
    """
    traced, shapes = _trace(source.function, mesh, source.weights, *source.arguments)
    jaxpr = fuse(traced.jaxpr)
    read = {id(variable) for equation in jaxpr.eqns for variable in equation.invars}
    leaves = jax.tree.leaves(source.weights)
    places = range(len(leaves))  # `function` must not hold the leaves, which an update replaces.
    kept = tuple(index for index in places if id(jaxpr.invars[index]) in read)

    def function(arrays: list[jax.Array], *arguments: Any) -> Any:
        given, unread = dict(zip(kept, arrays, strict=True)), jnp.zeros(())
        inputs = [*(given.get(index, unread) for index in places), *jax.tree.leaves(arguments)]
        return jax.tree.unflatten(jax.tree.structure(shapes), jax.core.eval_jaxpr(jaxpr, traced.consts, *inputs))

    function.__name__ = source.function.__name__
    return function, ([leaves[index] for index in kept],), kept


def _trace(function: Callable[..., Any], mesh: Any, *arguments: Any) -> Any:
    """The jaxpr that one device runs, and the shapes of its results."""
    trace, traced = jax.make_jaxpr(function, return_shape=True), []
    if mesh is None:
        return trace(*arguments)
    on_device = jax.shard_map(
        lambda *own: traced.append(trace(*own)), mesh=mesh, in_specs=jax.P(), out_specs=None, check_vma=False
    )
    jax.eval_shape(on_device, *arguments)
    return traced[0]


@contextlib.contextmanager
def _keeping_small_programs() -> Iterator[None]:
    """By default JAX stores only what took a second to compile, and most of these programs take less."""
    with _settings_lock:
        before = jax.config.values[_SHORTEST_KEPT]
        jax.config.update(_SHORTEST_KEPT, 0)
        try:
            yield
        finally:
            jax.config.update(_SHORTEST_KEPT, before)
