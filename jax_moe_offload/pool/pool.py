"""`ExpertPool`: the experts of any number of layers, wherever they live."""

import contextlib
import dataclasses
import functools
import operator
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn, Self

import jax
import jax.extend
import numpy as np
from jax.typing import DTypeLike

from jax_moe_offload import native
from jax_moe_offload.checks import check_number
from jax_moe_offload.errors import PoolError
from jax_moe_offload.native import machine
from jax_moe_offload.native.lifetime import is_ready
from jax_moe_offload.placement import Policy, Profile, TraceRecorder, Usage, make_policy
from jax_moe_offload.pool import topology
from jax_moe_offload.pool.arena import Arena
from jax_moe_offload.pool.binding import Binding
from jax_moe_offload.pool.budget import NO_TENANT, Budget, PoolPlan
from jax_moe_offload.pool.options import Options
from jax_moe_offload.pool.pieces import Tenant
from jax_moe_offload.pool.prompts import Prompts
from jax_moe_offload.pool.shard_set import ShardSet
from jax_moe_offload.pool.stats import Stats
from jax_moe_offload.sizes import format_size, parse_size
from jax_moe_offload.store import Activation, Arrays, ExpertShape, LayerArrays, Matrices

POLL_SECONDS = 0.0004

with jax.core.eval_context():
    _EAGER = jax.extend.core.get_opaque_trace_state()


class ExpertPool:
    """Keeps hot experts in slots on the device and the rest in host memory or on disk.

    Args:
        expert_memory: device memory for slots and staging, in bytes or as text such as "8GiB".
        slots: instead, a number of resident experts, with staging on top.
        resident: instead, the share of experts that are resident. With none of the three, a pool takes up to 80% of
            the GPU's free memory, and no slots without a GPU.
        misses: the route of an expert without a slot: "cpu" (native workers), "upload", "numpy" (a host callback), or
            "auto", which shares them between the first two by measured speed.
        policy: "adaptive", "threshold", "lru", "static", or a `Policy`.
        host: "all" keeps every expert in RAM, "offloaded" only those without a slot, and "disk" reads them from files.
        host_memory: with host="disk", RAM for the hottest experts without a slot.
        threads: CPU workers. By default they follow the cores that the process may use.
        profile: a file from `save_profile`, to start from.
        timeout: seconds without progress after which a call fails the pool.
        layers: how many layers will be added, if known. A pool that cannot fit is then refused at the first.
        grouped_uploads: False makes host="disk" upload each tensor apart, and wait for it. It is only for comparison.
        device: JAX's default device, unless given.
        activations: "int8" multiplies experts of integer codes in integers, which is faster and rounds more.
        mesh, axis: instead of `device`, spreads each layer's experts over this axis of a mesh. The budget is then for
            each device, which also gets a copy of the policy. `threads` and `host_memory` are for this process.
    """

    def __init__(
        self,
        expert_memory: int | str | None = None,
        *,
        slots: int | None = None,
        resident: float | None = None,
        misses: str = "auto",
        policy: str | Policy = "adaptive",
        host: str = "all",
        host_memory: int | str | None = None,
        threads: int | None = None,
        profile: str | os.PathLike[str] | None = None,
        timeout: float = 30.0,
        layers: int | None = None,
        grouped_uploads: bool = True,
        device: jax.Device | None = None,
        activations: str = "float",
        mesh: jax.sharding.Mesh | None = None,
        axis: str | None = None,
    ) -> None:
        self.device = topology.first_device(device, mesh)
        self.mesh, self.axis = mesh, topology.expert_axis(mesh, axis)
        threads = machine.default_threads(native.is_gpu(self.device)) if threads is None else threads
        self.options = Options(
            misses, host, host_memory, threads, timeout, layers, grouped_uploads, self.device, activations
        )
        self.policy = make_policy(policy)
        self.observers: list[Callable[[Usage], None]] = []  # Each is handed all the routing that the policy sees.
        budget = Budget.of(expert_memory, slots, resident)
        self.tenant: Tenant = NO_TENANT  # `load` sets it before the first layer.
        self.draft_layers = 0  # see `expect_draft_layer`
        self._shards = ShardSet(
            self.options, mesh, self.axis, budget, None if profile is None else Profile.load(profile)
        )
        self._lock = threading.RLock()
        self._prompts = Prompts(self._lock)
        self._process = os.getpid()
        self._added_in = _EAGER  # the trace in which the layers were added
        self._binding: Binding | None = None  # once it has started
        self._final_stats: Stats | None = None

    def expect(self, shape: ExpertShape) -> None:
        """Tells an empty pool each layer's sizes and formats, so that it has slots of every size from the start."""
        if not isinstance(shape, ExpertShape):
            raise TypeError(f"shape={shape!r} does not describe experts; give a jax_moe_offload.pool.ExpertShape")
        with self._lock, jax.core.eval_context():
            self.check()
            if self._shards.shape is not None:
                raise ValueError("this pool already knows its experts' shape; call expect once, before add_layer")
            self._shards.open(shape, self.tenant, self.policy)

    def add_layer(
        self,
        gate: Matrices | None,
        up: Matrices,
        down: Matrices,
        *,
        layout: str,
        gate_bias: Arrays | None = None,
        up_bias: Arrays | None = None,
        down_bias: Arrays | None = None,
        activation: str | Activation = "silu",
        dtype: DTypeLike | None = None,
        quantize: str | None = None,
    ) -> int:
        """Copies a layer's experts into the pool, and returns the layer's index.

        With layout="out_in", gate and up are [E, I, H] and down is [E, H, I]; "in_out" swaps the last two axes. Each
        may also be a sequence of E matrices, or `Packed`, and gate may be None. E and I may differ between layers.
        Biases are [E, I], [E, I] and [E, H]. `dtype` converts the weights, and `quantize` ("int8" or "int4") packs
        them. With host="disk", views of a read-only `np.memmap` stay in their file, and others go to a temporary one.
        """
        biases = gate_bias, up_bias, down_bias
        return self.add_arrays(LayerArrays.of((gate, up, down), biases, layout, activation, dtype, quantize))

    def add_arrays(self, arrays: LayerArrays) -> int:
        """`add_layer`, for arrays that have been checked."""
        trace = jax.extend.core.get_opaque_trace_state()
        with self._lock, jax.core.eval_context():
            self.check()
            if self._binding is not None:
                raise ValueError(
                    "this pool has started, so no layer can join it; add every layer before the first call"
                )
            # An abstract init cannot be told from one under jit, so its layers are real. A second init would add more.
            if self.layers and trace != self._added_in:
                raise ValueError(
                    f"this pool got its {self.layers} layers in one init and is now given more in another, and one of "
                    "the two is traced, as by eval_shape or jit; call add_layer once for each layer, outside any "
                    "transformation, and build the model with MoE(pool, layer, ...)"
                )
            self._added_in = trace
            return self._shards.add_layer(arrays, self.tenant, self.policy)

    @property
    def shape(self) -> ExpertShape:
        if self._shards.shape is None or not self.layers:
            raise ValueError("this pool has no layers yet; call add_layer first")
        return self._shards.shape

    @property
    def devices(self) -> list[jax.Device]:
        """The pool's devices in this process. `device` is the first."""
        return [self.device] if self.mesh is None else self.mesh.local_devices

    @property
    def layers(self) -> int:
        return self._shards.layers

    @property
    def plan(self) -> PoolPlan:
        """Where the memory goes, on this process's devices together. Before the start, for the layers added so far."""
        _ = self.shape  # Raises if there are none.
        plans = (shard.loader.plan(self.layers) if shard.manager is None else shard.plan for shard in self._shards)
        return functools.reduce(operator.add, plans)

    def start(self) -> None:
        """Fills the slots, after which no layer can join. The first call, `step()` or `placement()` does it too."""
        self.binding()

    def step(self) -> None:
        """Publishes the swaps that have arrived and starts the next. Call it between steps; it never blocks."""
        _refuse_tracing("step")
        shards = self._started()
        if self._lock.acquire(blocking=False):  # Otherwise another thread is doing the same work.
            try:
                for shard in shards:
                    shard.started.step()
            finally:
                self._lock.release()

    def step_until(self, result: jax.Array) -> None:
        """Waits for a step's result, and raises if a call failed. Meanwhile it steps, so that swaps land sooner."""
        peers = self._shards.peers
        # Without a GPU, the cores are better left to the step, unless it may be waiting for a process that has died.
        while (native.is_gpu(self.device) or peers) and not is_ready(result):
            self.step()
            time.sleep(POLL_SECONDS)
        try:
            result.block_until_ready()
            if peers and any(np.isnan(part.data).any() for part in result.addressable_shards):
                peers.await_failure()
        except jax.errors.JaxRuntimeError:
            if peers:
                peers.await_failure(silence=True)
            raise
        finally:
            self.check()  # If XLA reports the failure too, the pool names its cause.
        self.step()

    def wait(self) -> None:
        """Counts the calls that have run, and finishes and publishes the swaps that have been started."""
        _refuse_tracing("wait")
        with self._lock:
            for shard in self._started():
                shard.started.wait()

    def shrink(self, resident: float) -> None:
        """Lowers the resident share by evicting the coldest experts, with no recompile, and frees their slots."""
        check_number("resident", resident, 0, 1)
        with self._lock:
            self.wait()
            for shard, plan in [(shard, shard.plan_to_shrink(resident)) for shard in self._shards]:
                shard.shrink(plan)

    @contextlib.contextmanager
    def lending(self, size: int | str) -> Iterator[None]:
        """Frees this much of a loaded model's budget on each device. The coldest experts make room meanwhile."""
        size = parse_size("size", size)
        with self._lock:
            if size > (most := self.most_scratch()):
                raise ValueError(
                    f"the pool cannot lend {format_size(size)}: its budget has {format_size(most)} to spare;"
                    " raise gpu_memory, or ask for less"
                )
            for shard in self._shards:
                shard.arena.loans.append(size)
        try:
            self.rearrange()
            yield
        finally:
            with self._lock:
                for shard in self._shards:
                    shard.arena.loans.remove(size)
                if self._final_stats is None:
                    self.rearrange()

    def most_scratch(self) -> int:
        """The most that the arenas could leave to XLA now."""
        with self._lock:
            return min(arena.most_scratch(keeps_fewest=self.options.host == "offloaded") for arena in self.arenas)

    @property
    def holds_all(self) -> bool:
        """For the engine: whether every expert has a slot now."""
        return all(shard.started.holds_all for shard in self._started())

    @property
    def arenas(self) -> list[Arena]:
        """The arena of each of `devices`."""
        return [shard.arena for shard in self._started()]

    def rearrange(self, pages: Collection[int] | None = None, scratch: int | None = None) -> None:
        """For the engine: gives the arenas these pages of the KV cache, and leaves this much to XLA.

        If a page is removed, the others may move, so no program that uses pages may be running.
        """
        with self._lock:
            for shard in self._started():
                shard.arena.scratch = shard.arena.scratch if scratch is None else scratch
                shard.rearrange(pages)

    def reading_prompt(self, real_tokens: int, room_bytes: int) -> contextlib.AbstractContextManager[list[jax.Array]]:
        """For the engine, around one span of a prompt. Gives each layer's number, to pass untouched to its expert call.

        Those calls do not wait for the device unless a layer lacks experts. If the span will use most experts, up to
        `room_bytes` come from XLA on each device, to upload the next layer's experts early.
        """
        is_long = real_tokens >= self.shape.experts
        return self._prompts.reading(
            self._started(), self.layers - self.draft_layers, self.replicate, room_bytes if is_long else 0
        )

    def placement(self) -> np.ndarray:
        """Which experts have a slot on a device of this process, as bool [layers, experts]."""
        with self._lock:
            return np.any([shard.placement() for shard in self._started()], axis=0)

    def cached(self) -> np.ndarray:
        """Which experts have no slot and are in RAM, as bool [layers, experts]."""
        return np.any([shard.cached() for shard in self._started()], axis=0)

    def stats(self) -> Stats:
        """The counters of this process's devices together, which a `close()` that succeeds leaves readable."""
        if self._final_stats is not None:
            return self._final_stats
        self.check()
        if self._binding is None:
            return Stats()
        each = [shard.stats() for shard in self._shards]
        placement = np.any([stats.placement for stats in each], axis=0)  # type: ignore[arg-type]
        return dataclasses.replace(functools.reduce(operator.add, each), placement=placement)

    def expert_weights(self, layer: int, expert: int) -> tuple[np.ndarray, ...]:
        """Copies of (gate, up, down), or of (up, down), in "out_in" order, from wherever the expert lives now."""
        try:
            layer, expert = operator.index(layer), operator.index(expert)  # A narrow NumPy integer would overflow.
        except TypeError:
            raise TypeError(f"layer={layer!r} and expert={expert!r} name no expert; give two integers") from None
        with self._lock:
            self.check()
            experts = self.shape.experts_of(max(layer, 0))
            if not (0 <= layer < self.layers and 0 <= expert < experts):
                raise IndexError(
                    f"there is no expert {expert} of layer {layer}; "
                    f"the pool has layers 0 to {self.layers - 1}, with experts 0 to {experts - 1}"
                )
            if self.options.host == "disk":
                self.start()
        for shard in self._shards:
            if expert % shard.spec.devices == shard.spec.position:
                return shard.expert_weights(layer, expert)
        raise ValueError(f"expert {expert} is on a device of another process; ask for it there")

    def expect_draft_layer(self) -> None:
        """Says that the last layer will be a draft layer. Call it before adding the first.

        Profiles then leave that layer out, and so serve with drafts and without.
        """
        self.draft_layers = 1
        self._shards.profile = self._shards.profile and self._shards.profile.with_more_layers(1)

    def save_profile(self, path: str | os.PathLike[str]) -> None:
        """Saves what the policy has learnt of this process's experts, for `profile=`."""
        with self._lock:
            self.wait()
            scores = np.sum([shard.scores() for shard in self._shards], axis=0)
            Profile(scores[: self.layers - self.draft_layers], self.shape.hidden, self.shape.width).save(path)

    def check(self) -> None:
        """Raises `PoolError` if the pool is closed, or if a call has failed and so returned NaN."""
        if self._final_stats is not None:
            raise PoolError("this pool is closed; build a new one")
        self._shards.check()

    def close(self) -> None:
        """Lets the calls already dispatched finish, and frees everything. Raises `PoolError` if any call failed."""
        with self._lock:
            if self._final_stats is not None or os.getpid() != self._process:  # A forked child has no threads to stop.
                return
            stats = Stats()
            try:
                if self._binding is not None:
                    self._binding.owner.await_dispatched(self.options.timeout)
                stats = self.stats()
            finally:
                self._final_stats = stats
                self._shards.close()

    def binding(self) -> Binding:
        """What a layer call needs of this pool. It starts the pool."""
        self.check()
        if self._binding is None:
            with self._lock, jax.core.eval_context():
                observer = functools.partial(_notify, self.observers, self.mesh is not None and self.mesh.size > 1)
                self._binding = self._binding or self._shards.start(self.shape, observer)
        return self._binding

    @property
    def sharding(self) -> jax.sharding.Sharding:
        """The sharding of an array that is whole on each of the pool's devices."""
        if self.mesh is None:
            return jax.sharding.SingleDeviceSharding(self.device)
        return jax.NamedSharding(self.mesh, jax.P())

    def replicate(self, arrays: Any) -> Any:
        """Puts a tree of arrays on the pool's device, or a copy on each device of its mesh."""
        if self.mesh is None:
            return jax.device_put(arrays, self.device)
        # Across processes, `device_put` would send each array to all the others, to compare.
        return jax.tree.map(lambda a: jax.make_array_from_callback(np.shape(a), self.sharding, lambda _: a), arrays)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self.close()
        except PoolError:
            if kind is None:
                raise

    def __deepcopy__(self, _: object) -> Self:
        """Copies of a model share its pool."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("an ExpertPool cannot be pickled; save the model's state, and add the experts to a new pool")

    def __repr__(self) -> str:
        return f"ExpertPool({self.layers} layers on {self.mesh or self.device}, host={self.options.host!r})"

    def _started(self) -> ShardSet:
        self.binding()
        return self._shards


def _notify(observers: list[Callable[[Usage], None]], in_parts: bool, usage: Usage) -> None:
    for observer in observers:
        if in_parts and isinstance(observer, TraceRecorder):
            raise ValueError(
                "a trace needs whole calls, and each device logs only its own choices; record on one device"
            )
        observer(usage)


def _refuse_tracing(method: str) -> None:
    if jax.extend.core.get_opaque_trace_state() != _EAGER:
        raise RuntimeError(
            f"pool.{method}() was called under jit or another transformation, where it would run once, while tracing; "
            "call it from Python between steps"
        )
