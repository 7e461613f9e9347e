"""Loads a decoder's weights: the dense ones onto the device, and the experts into a pool."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import jax
import numpy as np

from jax_moe_offload.checkpoint import TensorSource
from jax_moe_offload.checkpoint.ngram_table import NgramTable
from jax_moe_offload.checkpoint.tensors import Shards
from jax_moe_offload.models.decoder import Decoder
from jax_moe_offload.models.lora import Band
from jax_moe_offload.models.weights import Tree, Weight
from jax_moe_offload.ops.linear import LowRank
from jax_moe_offload.ops.tiled import Matrix
from jax_moe_offload.pool import ExpertPool

Progress = Callable[[str, int, int], None]  # (stage, done, total)

_READERS = 8
_BYTES_UNDER_WAY = 512 * 2**20  # of dense weights between the source and the device; a larger one goes alone


@dataclasses.dataclass(frozen=True)
class Model:
    decoder: Decoder
    dtype: np.dtype
    weights: Tree
    pool: ExpertPool
    # Both go by the name of a projection's matrix: how its adapter is laid out, and whether one was merged into it.
    adapter_bands: Mapping[str, tuple[Band, ...]] = dataclasses.field(default_factory=dict)
    merged: frozenset[str] = frozenset()
    vision_weights: Tree = None  # Those of `decoder.vision`, in RAM. They visit the device only for an image.
    draft_weights: Tree = None  # Those of `decoder.draft`.

    @property
    def adapter_bytes(self) -> int:
        nodes = jax.tree.leaves(self.weights, is_leaf=lambda node: isinstance(node, LowRank))
        return sum(array.nbytes for node in nodes if isinstance(node, LowRank) for array in node)

    @classmethod
    def load(
        cls,
        decoder: Decoder,
        source: TensorSource,
        dtype: np.dtype,
        pool: ExpertPool,
        progress: Progress,
        quantize: str | None = None,
    ) -> Self:
        """Fills an empty pool, with experts packed as `quantize` says. Every tensor is checked before any is read."""
        shape = decoder.expert_shape(dtype, quantize)
        dense, structure = jax.tree.flatten((decoder.weights(), decoder.draft_weights()))
        for weight in dense:
            weight.check(source)
        if decoder.tied and isinstance(source, Shards):
            source.check_tied()
        experts = [mlp.expert_tensors(source) for mlp in decoder.pooled_mlps]

        # Dense weights go first, so that their host copies are gone before the store fills the RAM.
        arrays: list[Matrix | NgramTable] = []
        with _unchanged(source):
            for array in _read_dense(dense, source, dtype, pool):
                arrays.append(array)
                progress("Loading dense weights", len(arrays), len(dense))

        if decoder.expert_formats:
            pool.expect(shape)
        for done, tensors in enumerate(experts):
            progress("Loading experts", done, len(experts))
            with _unchanged(source):
                pool.add_layer(
                    **tensors._asdict(), layout="out_in", activation=shape.activation, dtype=dtype, quantize=quantize
                )
        with _unchanged(source):
            pool.start()
            arrays = [_guarded(array, pool) if isinstance(array, NgramTable) else array for array in arrays]
        progress("Loading experts", len(experts), len(experts))
        weights, draft_weights = jax.tree.unflatten(structure, arrays)
        return cls(decoder, dtype, weights, pool, draft_weights=draft_weights)


def _guarded(table: NgramTable, pool: ExpertPool) -> NgramTable:
    """It is read from its files for as long as the model runs, so a change to them must fail the pool."""
    # Programs keep the table. If that held the pool's owners, the pool could never be collected.
    native_pools = [member.owner.pool for member in pool.binding().members]

    def fail(reason: str) -> None:
        for native_pool in native_pools:
            native_pool.fail(reason)

    guarded = dataclasses.replace(table, fail=fail)
    _ = guarded.native  # Opens the files now, while they are known to be unchanged.
    return guarded


@contextlib.contextmanager
def _unchanged(source: TensorSource) -> Iterator[None]:
    """A shard that is written meanwhile would give a mixture of two models, or an error that hides the cause."""
    check = getattr(source, "check_unchanged", lambda: None)
    check()
    try:
        yield
    except Exception:
        check()
        raise
    check()


def _read_dense(weights: list[Weight], source: TensorSource, dtype: np.dtype, pool: ExpertPool) -> Iterator[Matrix]:
    def read(weight: Weight) -> Matrix:
        on_host = weight.read(source, dtype, pool.options.activations == "int8")
        return jax.block_until_ready(pool.replicate(on_host))  # Waiting frees the host copy.

    under_way: collections.deque[tuple[Future[Matrix], int]] = collections.deque()
    with ThreadPoolExecutor(_READERS) as readers:
        for weight in weights:
            while under_way and sum(size for _, size in under_way) + weight.nbytes(dtype) > _BYTES_UNDER_WAY:
                yield under_way.popleft()[0].result()
            under_way.append((readers.submit(read, weight), weight.nbytes(dtype)))
        for future, _ in under_way:
            yield future.result()
