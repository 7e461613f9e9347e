"""What a model asks of its weights, and the answers of a folder of safetensors files."""

import functools
from typing import Protocol

import numpy as np

from jax_moe_offload.checkpoint.config import Config
from jax_moe_offload.checkpoint.experts import ExpertLayouts, ExpertTensors
from jax_moe_offload.checkpoint.folder import Folder
from jax_moe_offload.checkpoint.index import Index
from jax_moe_offload.checkpoint.interleaved import Interleaved, find_interleaved, find_joined_convolution
from jax_moe_offload.checkpoint.matrices import Fetch, Headers, StoredMatrix, check_as_planned, find_scheme, has_matrix
from jax_moe_offload.checkpoint.ngram_table import NgramTable, read_ngram_table
from jax_moe_offload.checkpoint.safetensors import DTYPES, FLOATS
from jax_moe_offload.checkpoint.schemes import Quantization
from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.store import Packed, dequantize
from jax_moe_offload.store.formats import Format, Formats

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
EXPERT_TABLE = ".tid2eid"  # ends the name of the one kind of dense tensor that holds integers


class TensorSource(Protocol):
    """Where a model's weights come from. Each method raises `CheckpointError` if a name or a shape does not match."""

    def check(self, name: str, shape: tuple[int, ...]) -> np.dtype:
        """Returns a dense tensor's dtype without reading it."""

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Returns a dense tensor. Several threads call it at once."""

    def experts(self, block: str, experts: int, hidden: int, width: int, gated: bool = True) -> ExpertTensors:
        """Returns views of the experts under the prefix `block`. A model asks for all layers' before it copies any.

        `gated` is passed only if it is false.
        """


class Shards:
    """The `TensorSource` and `PackedSource` of a folder, whose config declares `quantization`.

    If the config says `tied`, the one matrix may have been saved under the embedding's name or under the head's.
    """

    def __init__(
        self,
        folder: Folder,
        quantization: Quantization | None = None,
        *,
        tied: bool = False,
        weights_file: str | None = None,
        config: Config | None = None,
    ) -> None:
        self.folder, self._config = folder, config
        self._index, self._quantization, self._tied = Index(folder, weights_file), quantization, tied

    def stored_dtype(self) -> np.dtype | None:
        """The embedding's, without fetching a shard. None if the headers are out of reach, as they are offline."""
        stored = self._peek(EMBEDDING) or self._peek(HEAD)
        return DTYPES[stored] if stored in FLOATS else None

    def has_own_head(self) -> bool:
        """Whether the files have a head that differs from the embedding. An unfetched head is assumed to."""
        peek = self._index.peek_header
        if self._quantization and not (peek(EMBEDDING) and peek(HEAD)):  # Either may be codes, under another name.
            return has_matrix(peek, EMBEDDING) and has_matrix(peek, HEAD)
        if not (self._peek(HEAD) and self._peek(EMBEDDING)):
            return False
        return not self._index.is_fetched or self._head_differs

    def may_have(self, name: str) -> bool:
        """Whether a header has this tensor, without fetching a shard."""
        return self._index.peek_header(name) is not None

    def check_tied(self) -> None:
        """Raises unless the embedding can serve as the head, now that the shards are there to be read."""
        if HEAD in self._index and EMBEDDING in self._index and self._head_differs:
            raise CheckpointError(f"the config ties {HEAD} to the embedding, but the files have their own; load again")

    def check_unchanged(self) -> None:
        self._index.check_unchanged()

    def file_versions(self) -> list[tuple[int, ...] | None]:
        return self._index.file_versions()

    def name_in_files(self, name: str) -> str | None:
        """With the prefix and the spelling that the files have. None if they hold it only as codes."""
        return self._index.name_in_files(self._stored_name(name, self._index.header))

    def format(self, name: str, shape: tuple[int, int]) -> Format | None:
        if self._quantization is None or find_interleaved(self._config, name):
            return None
        name = self._stored_name(name, self._index.peek_header)
        scheme = find_scheme(self._index.peek_header, self._quantization, name, shape)
        return scheme.format(name, shape) if scheme else None

    def expert_formats(self, block: str, experts: int, hidden: int, width: int) -> Formats | None:
        return ExpertLayouts(self._index, self._quantization, block, experts, hidden, width).formats()

    def input_order(self, name: str) -> None:
        """Groups of scattered columns are refused, so every matrix is in order."""

    def check(self, name: str, shape: tuple[int, ...]) -> np.dtype:
        if fused := self._fused(name, shape):
            return self.check(fused.name, (fused.length, *shape[1:]))
        if self._packed(name, shape, self._index.view):
            return np.dtype(np.float32)
        return self._index.view(self._stored_name(name, self._index.header), shape, _dtypes(name)).dtype

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if fused := self._fused(name, shape):
            return self.read(fused.name, (fused.length, *shape[1:]))[fused.rows]
        if packed := self._packed(name, shape, self._index.read):
            return dequantize(packed, (shape[0], shape[1]))
        return self._index.read(self._stored_name(name, self._index.header), shape, _dtypes(name))

    def read_packed(self, name: str, shape: tuple[int, int]) -> Packed:
        if packed := self._packed(name, shape, self._index.read):
            return packed
        raise ValueError(f"{name} is not packed, as its format is None; use read")

    def experts(self, block: str, experts: int, hidden: int, width: int, gated: bool = True) -> ExpertTensors:
        return ExpertLayouts(self._index, self._quantization, block, experts, hidden, width, gated).read()

    def ngram_table(self, name: str, order: int, heads: int, columns: int) -> NgramTable:
        return read_ngram_table(self._index, name, order, heads, columns)

    @functools.cached_property
    def _head_differs(self) -> bool:
        return not self._index.are_equal(EMBEDDING, HEAD)

    def _fused(self, name: str, shape: tuple[int, ...]) -> Interleaved | None:
        joined = find_joined_convolution(name, shape)
        return joined if joined and joined.name in self._index else find_interleaved(self._config, name)

    def _peek(self, name: str) -> str | None:
        try:
            return self._index.peek(name)
        except CheckpointError:  # A plan needs no weights, and a load meets the same error when it reads them.
            return None

    def _stored_name(self, name: str, headers: Headers) -> str:
        if name != EMBEDDING or not self._tied:
            return name
        return HEAD if has_matrix(headers, HEAD) and not has_matrix(headers, EMBEDDING) else name

    def _packed(self, name: str, shape: tuple[int, ...], fetch: Fetch) -> Packed | None:
        if self._quantization is None or len(shape) != 2 or not name.endswith(".weight"):
            return None
        stored = self._stored_name(name, self._index.header)
        scheme = find_scheme(self._index.header, self._quantization, stored, shape)
        packed = None
        if scheme:
            packed = StoredMatrix(self._index, self._quantization, fetch, stored, shape, scheme).packed()
        check_as_planned(name, self.format(name, shape), scheme.format(name, shape) if scheme else None)
        return packed


def _dtypes(name: str) -> tuple[str, ...]:
    return ("I64", "I32") if name.endswith(EXPERT_TABLE) else FLOATS
