"""Reads and writes LoRA adapters. A file has two factors for each linear layer, while a projection fuses several."""

import collections
import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.checkpoint.adapters import Pair, read_adapter, write_peft
from jax_moe_offload.checkpoint.folder import expanded
from jax_moe_offload.checkpoint.naming import Naming
from jax_moe_offload.models.decoder import Decoder
from jax_moe_offload.models.families import family_name, with_family_defaults
from jax_moe_offload.models.layer import HALVES
from jax_moe_offload.models.lora import Band, Factors, runs
from jax_moe_offload.models.model import Model
from jax_moe_offload.models.weights import Tree, Weight
from jax_moe_offload.ops.linear import Affine, LowRank

Adapters = Mapping[str, Factors]  # by the name of a projection's matrix


class AdapterSize(NamedTuple):
    """What a plan needs to know of a model's adapters."""

    nbytes: int = 0
    mixer_columns: int = 0  # The most float32 temporaries for each token, of any adapter in that half of a layer.
    mlp_columns: int = 0

    @classmethod
    def of(cls, decoder: Decoder, adapters: Adapters, gpu: bool) -> Self:
        def columns(tree: Tree) -> dict[str, int]:
            return {matrix.name: sum(matrix.shape) for matrix in _matrices(tree) if matrix.name in adapters}

        weights = decoder.weights()
        nbytes = sum(
            4 * LowRank.padded_rank(len(adapters[name].b), gpu) * size for name, size in columns(weights).items()
        )
        halves = ([layer.get(part) for layer in weights["layers"] for part in parts] for parts in HALVES.values())
        return cls(nbytes, *(max(columns(half).values(), default=0) for half in halves))

    def scratch_bytes(self, chunk: int, span: int) -> int:
        return 4 * max(chunk * self.mixer_columns, span * self.mlp_columns)


NO_ADAPTERS = AdapterSize()


def read_adapters(source: str | os.PathLike[str], decoder: Decoder, config: Config) -> Adapters:
    matrices = list(_matrices(decoder.weights()))
    shapes = {name: shape for matrix in matrices for name, shape in matrix.parts}
    pairs = read_adapter(source, with_family_defaults(config), family_name(config), shapes)
    return {matrix.name: _fused(matrix, pairs) for matrix in matrices if any(name in pairs for name, _ in matrix.parts)}


def write_adapters(
    folder: str | os.PathLike[str], adapters: Adapters, decoder: Decoder, naming: Naming, dropout: float
) -> None:
    pairs: dict[str, Pair] = {}
    for matrix in _matrices(decoder.weights()):
        if matrix.name in adapters:
            pairs |= _unfused(matrix, adapters[matrix.name], naming)
    write_peft(expanded(folder), pairs, dropout, family_name(naming.config))


def with_adapters(model: Model, adapters: Adapters) -> Model:
    def attach(described: Any, weights: Any) -> Any:
        if not isinstance(described, Affine) or described.matrix.name not in adapters:
            return weights
        adapter, _ = adapters[described.matrix.name].on(model.pool).for_engine(weights.matrix.shape[0], model.pool)
        return weights._replace(adapter=jax.device_put(adapter, model.pool.sharding))

    weights = jax.tree.map(attach, model.decoder.weights(), model.weights, is_leaf=_is_projection)
    return dataclasses.replace(
        model, weights=weights, adapter_bands={name: own.bands for name, own in adapters.items()}
    )


def _is_projection(node: Any) -> bool:
    return isinstance(node, Affine)


def _matrices(described: Tree) -> Iterator[Weight]:
    return (node.matrix for node in jax.tree.leaves(described, is_leaf=_is_projection) if _is_projection(node))


def _fused(matrix: Weight, pairs: Mapping[str, Pair]) -> Factors:
    """One adapter for the fused matrix. Layers with equal first factors, as `add_lora` makes them, share ranks."""
    firsts, found = list[np.ndarray](), []
    for (name, _), outputs in zip(matrix.parts, runs(matrix.widths), strict=True):
        if (pair := pairs.get(name)) is not None:
            index = next((index for index, a in enumerate(firsts) if np.array_equal(a, pair.a)), len(firsts))
            firsts[index : index + 1] = [pair.a]
            found.append((Band(runs(list(map(len, firsts)))[index], outputs, pair.scale), pair.b))
    a = np.concatenate(firsts)
    b = np.zeros((len(a), sum(matrix.widths)), np.float32)
    for band, own in found:
        b[np.ix_(band.ranks, band.outputs)] = own.T
    return Factors(a.T, b, tuple(band for band, _ in found))


def _unfused(matrix: Weight, factors: Factors, naming: Naming) -> dict[str, Pair]:
    """Undoes `_fused`. The keys name the checkpoint's matrices, one of which may interleave several layers' rows."""
    a, b = (np.asarray(array, np.float32) for array in factors[:2])
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        raise ValueError(f"the adapter of {matrix.name} holds NaN or infinity; go back to an earlier step")
    layers = dict(zip(runs(matrix.widths), (name for name, _ in matrix.parts), strict=True))
    by_name = collections.defaultdict(list)
    for band in factors.bands:
        place = naming.of_module(layers[band.outputs], len(band.outputs))
        by_name[place.name].append((band, place))
    pairs = {}
    for name, found in by_name.items():
        scale, whole = found[0][0].scale, np.zeros((found[0][1].length, len(b)), np.float32)
        for band, place in found:
            whole[np.ix_(place.rows, np.array(band.ranks))] = b[np.ix_(band.ranks, band.outputs)].T * (
                band.scale / scale
            )
        ranks = sorted({rank for band, _ in found for rank in band.ranks})
        pairs[name] = Pair(a.T[ranks], whole[:, ranks], scale)
    return pairs
