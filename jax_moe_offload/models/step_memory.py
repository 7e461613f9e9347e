"""An estimate of the device memory that a training step takes, from a decoder's sizes alone.

Its factors are a little above what XLA's buffer assignment gave each kind of layer, for a GPU.
"""

import dataclasses
import math

import jax
import numpy as np

from jax_moe_offload.models.blocks.attention import Attention
from jax_moe_offload.models.blocks.compressed_attention import CompressedAttention
from jax_moe_offload.models.blocks.connections import PreNorm
from jax_moe_offload.models.blocks.delta_net import DeltaNet
from jax_moe_offload.models.blocks.depth_connection import DepthConnection
from jax_moe_offload.models.blocks.indexed_attention import IndexedAttention
from jax_moe_offload.models.blocks.latent_attention import LatentAttention
from jax_moe_offload.models.blocks.mamba import Mamba
from jax_moe_offload.models.blocks.relative_attention import RelativeAttention
from jax_moe_offload.models.blocks.sparse_mlp import SparseMlp
from jax_moe_offload.models.decoder import Decoder
from jax_moe_offload.models.layer import Layer
from jax_moe_offload.models.log_probs import chunk_tokens
from jax_moe_offload.models.weights import Tree
from jax_moe_offload.ops.attention import BLOCK_QUERIES
from jax_moe_offload.ops.linear import Affine
from jax_moe_offload.ops.sequences import stretch_tokens

_FLOAT = 4
# How many copies of each kind of array are alive at once.
_PROJECTED, _STREAMS, _LATENTS, _SCORES, _STRETCHES, _RECURRENT, _LOGITS = 1.5, 4, 2, 6, 4, 1.5, 4
_SLOTS, _MIXED, _BIASES = 2, 8, 2  # Inkling's: each slot that a block reads, each of its inputs, and attention's biases
_TRAINED = 8  # the gradient, and the weight and Adam's two moments both before and after
_GAPS, _WORKSPACE_BYTES = 1.1, 128 * 2**20


def step_bytes(decoder: Decoder, dtype: np.dtype, batch: int, tokens: int, remat: bool, trained_bytes: int) -> int:
    """For the gradient of `log_probs` on `[batch, tokens]`, and an update by Adam of so many bytes of weights."""
    rows = batch * tokens
    activations = [rows * _FLOAT * _columns(decoder, layer) for layer in decoder.layers]
    passing = [_passing_bytes(decoder, layer, dtype, batch, tokens) for layer in decoder.layers]
    if remat:
        kept = sum(_checkpoint_bytes(decoder, layer, dtype, rows) for layer in decoder.layers)
        passing = [own + others for own, others in zip(activations, passing, strict=True)]
    else:
        kept = sum(activations) + dtype.itemsize * sum(map(_matrix_size, decoder.layers))
        if stretch_tokens(batch, tokens) >= tokens:  # A recurrence then computes nothing again.
            recurrent = (layer for layer in decoder.layers if isinstance(layer.mixer, DeltaNet | Mamba))
            kept += sum(round(_RECURRENT * batch * layer.mixer_scratch_bytes(tokens, tokens)) for layer in recurrent)
    logits = _LOGITS * _FLOAT * batch * chunk_tokens(batch, tokens)
    head = decoder.vocabulary * (logits + (_FLOAT + dtype.itemsize) * decoder.hidden)
    head += _STREAMS * _FLOAT * rows * decoder.residual_width
    return round(_GAPS * (kept + max(head, *passing))) + _TRAINED * trained_bytes + _WORKSPACE_BYTES


def _weights(layer: Layer) -> Tree:
    """With those that it borrows, since each visit to a looped layer has its own activations and copies."""
    return dataclasses.replace(layer, borrowed=()).weights()


def _matrices(layer: Layer) -> list[tuple[int, ...]]:
    nodes = jax.tree.leaves(_weights(layer), is_leaf=lambda node: isinstance(node, Affine))
    return [node.matrix.shape for node in nodes if isinstance(node, Affine)]


def _matrix_size(layer: Layer) -> int:
    return sum(map(math.prod, _matrices(layer)))


def _checkpoint_bytes(decoder: Decoder, layer: Layer, dtype: np.dtype, rows: int) -> int:
    """A layer's input, its weights, and its experts' output unless that is only added to the stream."""
    output = 0 if isinstance(layer.mlp_connection, PreNorm | None) else dtype.itemsize * decoder.hidden
    weights = sum(weight.nbytes(dtype) for weight in jax.tree.leaves(_weights(layer)))
    return rows * (_FLOAT * decoder.residual_width + output) + weights


def _columns(decoder: Decoder, layer: Layer) -> int:
    """The floats for each token that pass from a layer's forward pass to its backward pass."""
    columns = _PROJECTED * sum(map(sum, _matrices(layer))) + _STREAMS * decoder.residual_width
    match layer.mixer:
        case LatentAttention(heads=heads):
            columns += _LATENTS * 2 * heads.count * heads.rank
        case CompressedAttention(heads=count, size=size):
            columns += _LATENTS * 2 * count * size
        case RelativeAttention(heads=relative, taps=taps):
            convolved = 2 * relative.kv_heads * relative.size + 2 * decoder.hidden  # keys, values and both outputs
            columns += _BIASES * relative.count * relative.reach + taps * convolved
    for connection in (layer.mixer_connection, layer.mlp_connection):
        if isinstance(connection, DepthConnection):
            mix = connection.mix
            columns += (_SLOTS * len(mix.sources + mix.messages) + _MIXED * mix.outputs) * mix.hidden
    return round(columns)


def _passing_bytes(decoder: Decoder, layer: Layer, dtype: np.dtype, batch: int, tokens: int) -> int:
    """A layer's matrices as floats, and the temporaries of its mixer's loop or of its experts."""
    match layer.mixer:
        case Attention(heads=heads) | LatentAttention(heads=heads) | RelativeAttention(heads=heads):
            loop = _SCORES * _FLOAT * batch * min(tokens, BLOCK_QUERIES) * heads.count * tokens
        case IndexedAttention() | CompressedAttention():
            loop = _STRETCHES * batch * layer.mixer_scratch_bytes(min(tokens, BLOCK_QUERIES), tokens)
        case _:
            loop = _STRETCHES * batch * layer.mixer_scratch_bytes(stretch_tokens(batch, tokens), tokens)
    experts = 0
    if isinstance(mlp := layer.mlp, SparseMlp):
        experts = mlp.expert_shape(dtype).scratch_bytes(batch * tokens, mlp.routing.top_k, backward=True)
    return (_FLOAT + dtype.itemsize) * _matrix_size(layer) + max(loop, experts)
