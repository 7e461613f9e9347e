"""A loaded checkpoint as a Flax NNX module."""

import math
import numbers
import os
import warnings
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from jax_moe_offload.checkpoint.naming import Naming
from jax_moe_offload.checks import check_count
from jax_moe_offload.models.adapters import read_adapters, write_adapters
from jax_moe_offload.models.blocks.indexed_attention import IndexedAttention
from jax_moe_offload.models.export import to_model, to_tensors
from jax_moe_offload.models.forward import Forward, Outputs, Tokens
from jax_moe_offload.models.lora import Band, Factors, Lora, runs, unwrap
from jax_moe_offload.models.model import Model
from jax_moe_offload.models.step_memory import step_bytes
from jax_moe_offload.models.targets import choose_layers
from jax_moe_offload.models.variables import Block, Linear, Site, projections, to_variables
from jax_moe_offload.pool import ExpertPool


class CausalLM(nnx.Module):
    """What `llm.module()` returns. Its state is the dense weights, and the experts stay frozen in the pool.

    Attributes:
        embedding, norm, head: variables. A model whose head is its embedding has no `head`.
        layers: for each, a `mixer` and an `mlp` with their connections. The projections in those are `Linear`s.
    """

    layers: nnx.List

    def __init__(self, forward: Forward, model: Model, naming: Naming) -> None:
        self._forward, self._naming, self._names = forward, naming, tuple(sorted(model.weights))
        self._dtype, self._merged = model.dtype, model.merged
        self._has_served_adapters = bool(model.adapter_bands)  # `llm` has them too, so replacing them loses nothing.
        described = forward.decoder.weights()
        for name, part in described.items():
            setattr(self, name, to_variables(part, model.weights[name]))
        for site in projections(described, self, model.weights):
            if bands := model.adapter_bands.get(site.matrix.name):
                site.put(Lora(site.module, Factors.from_engine(site.weights.adapter, bands, sum(site.matrix.widths))))

    @property
    def pool(self) -> ExpertPool:
        return self._forward.pool

    @property
    def vocabulary(self) -> int:
        return self._forward.decoder.vocabulary

    def __call__(
        self,
        token_ids: ArrayLike,
        mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        routing: ArrayLike | None = None,
    ) -> Outputs:
        """Each starts with `[batch, tokens]`. `mask` is true for real tokens, which get what they would without others.

        A new document starts wherever `segment_ids` changes, and gets what it would alone. `routing`
        `[batch, tokens, layers, top_k]` replaces the routers' choices, except where it is negative.
        """
        return self._forward(self._variables(), self._tokens(token_ids, mask, segment_ids, routing))

    def log_probs(
        self,
        token_ids: ArrayLike,
        mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        routing: ArrayLike | None = None,
    ) -> jax.Array:
        """Float32 `[batch, tokens - 1]`, of each token but the first. It never holds all the logits, nor does `grad`.

        Padding gets 0, and so does the first token of a document.
        """
        return self._forward(self._variables(), self._tokens(token_ids, mask, segment_ids, routing), scores=True)[:, 1:]

    def _variables(self) -> Block:
        self.pool.check()
        return Block({name: getattr(self, name) for name in self._names})

    def _tokens(self, token_ids: ArrayLike, mask: ArrayLike | None, segment_ids: Any, routing: Any) -> Tokens:
        ids = token_ids if isinstance(token_ids, jax.Array) else np.asarray(token_ids)
        if ids.ndim != 2 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise ValueError(f"token_ids is {ids.dtype} {list(ids.shape)}; it must be integers [batch, tokens]")
        if mask is None:
            mask = np.ones(ids.shape, bool)
        real = _as_mask(mask)
        if real.shape != ids.shape:
            raise ValueError(f"mask has shape {list(real.shape)}; it must be that of token_ids, {list(ids.shape)}")
        if isinstance(ids, np.ndarray) and isinstance(real, np.ndarray):  # On the device, a bad id gives NaN.
            for token in (ids[real].min(initial=0), ids[real].max(initial=0)):
                check_count("a token id", int(token), 0, self.vocabulary - 1)
        if segment_ids is not None:
            segment_ids = segment_ids if isinstance(segment_ids, jax.Array) else np.asarray(segment_ids)
            if segment_ids.shape != ids.shape or not jnp.issubdtype(segment_ids.dtype, jnp.integer):
                raise ValueError(
                    f"segment_ids is {segment_ids.dtype} {list(segment_ids.shape)};"
                    f" it must be integers {list(ids.shape)}"
                )
            if any(layer.ngrams or isinstance(layer.mixer, IndexedAttention) for layer in self._forward.decoder.layers):
                raise ValueError(
                    "segment_ids is not supported with Qwen's indexer or n-grams; give each document its own row"
                )
        return Tokens(ids, real, segment_ids, None if routing is None else self._checked_routing(routing, ids.shape))

    def _checked_routing(self, given: Any, tokens: tuple[int, ...]) -> Any:
        routing, mlps = given if isinstance(given, jax.Array) else np.asarray(given), self._forward.decoder.sparse_mlps
        shape = (*tokens, len(self._forward.decoder.pool_layers), mlps[0].routing.top_k)
        if routing.shape != shape or not jnp.issubdtype(routing.dtype, jnp.integer):
            raise ValueError(
                f"routing is {routing.dtype} {list(routing.shape)}; it must be integers [batch, tokens, layers, top_k],"
                f" which is {list(shape)}"
            )
        if isinstance(routing, np.ndarray):  # On the device, a bad id gives NaN.
            check_count("an expert's id in routing", int(routing.max(initial=0)), 0, mlps[0].experts - 1)
        return routing

    def add_lora(
        self,
        rank: int,
        rngs: nnx.Rngs,
        alpha: float | None = None,
        targets: str | Iterable[str] | None = None,
        dropout: float = 0.0,
    ) -> None:
        """Wraps projections in `nnx.LoRA`s, which start by changing nothing.

        Args:
            alpha: an adapter's term is multiplied by `alpha / rank`. By default it is the rank.
            targets: ends of the checkpoint's names for layers, such as "q_proj" or "shared_expert.up_proj", or
                "all-linear" for all but the routers. By default, the projections of the mixers.
            dropout: the share of an adapter's inputs that are dropped, until `eval()`.
        """
        check_count("rank", rank, 1)
        if alpha is not None and not (isinstance(alpha, numbers.Real) and 0 < alpha < math.inf):
            raise ValueError(f"alpha={alpha!r} is not valid; give a positive number")
        if not (isinstance(dropout, numbers.Real) and 0 <= dropout < 1):
            raise ValueError(f"dropout={dropout!r} is not valid; give a share from 0 up to but not including 1")
        sites, scale = self._sites(), 1.0 if alpha is None else float(alpha) / rank
        chosen = choose_layers(targets, sites, self._forward.decoder.weights(), self._naming)
        self._make_way_for_adapters()
        for site in sites:
            widths = site.matrix.widths
            layers = zip(site.matrix.parts, runs(widths), strict=True)
            if bands := tuple(Band(range(rank), outputs, scale) for (name, _), outputs in layers if name in chosen):
                fresh = nnx.LoRA(site.matrix.shape[1], rank, sum(widths), rngs=rngs)
                factors = Factors(fresh.lora_a[...], fresh.lora_b[...], bands)
                site.put(Lora(site.module, factors, nnx.Dropout(dropout, rngs=rngs) if dropout else None))

    def load_adapter(self, source: str | os.PathLike[str]) -> None:
        """Replaces its LoRAs with those of a PEFT folder, a Hub id or a GGUF adapter. They can be trained further."""
        adapters = read_adapters(source, self._forward.decoder, self._naming.config)
        self._remove_adapters()
        for site in self._sites():
            if (factors := adapters.get(site.matrix.name)) is not None:
                site.put(Lora(site.module, factors.on(self.pool)))

    def save_adapter(self, folder: str | os.PathLike[str]) -> None:
        """Writes its LoRAs as PEFT does, under the checkpoint's names. Other weights are not saved."""
        adapters, dropout = {}, 0.0
        for site in self._sites():
            base, factors = unwrap(site.module, site.matrix.widths)
            if type(base) is not Linear or site.matrix.name in self._merged:
                raise ValueError(
                    f"{site.matrix.name} has an adapter that is not a LoRA, which PEFT's folder cannot hold; save the"
                    " module's state instead"
                )
            if factors is not None:
                adapters[site.matrix.name] = factors
            if isinstance(site.module, Lora) and site.module.dropout is not None:
                dropout = float(site.module.dropout.rate)
        if not adapters:
            raise ValueError("this module has no adapter to save; call add_lora or load_adapter first")
        write_adapters(folder, adapters, self._forward.decoder, self._naming, dropout)

    def step_bytes(self, batch: int, tokens: int) -> int:
        """About the most device memory that a step of Adam on `log_probs` of `[batch, tokens]` takes.

        It counts on training the LoRAs or, if there are none, every parameter. `pool.lending` frees that memory.
        """
        sizes = check_count("batch", batch, 1), check_count("tokens", tokens, 1)
        trained = jax.tree.leaves(nnx.state(self, nnx.LoRAParam)) or jax.tree.leaves(nnx.state(self, nnx.Param))
        forward, trained_bytes = self._forward, sum(array.nbytes for array in trained)
        return step_bytes(forward.decoder, self._dtype, *sizes, forward.remat, trained_bytes)

    def tensors(self) -> dict[str, jax.Array]:
        """The dense tensors by their names in the checkpoint, with adapters merged. Packed ones are left out."""
        return to_tensors(self, self._forward.decoder.weights(), self._dtype, self._naming)

    def as_model(self, model: Model) -> Model:
        """`model` with these weights, for an engine."""
        return to_model(self, model, self._merged)

    def _sites(self) -> list[Site]:
        return list(projections(self._forward.decoder.weights(), self))

    def _make_way_for_adapters(self) -> None:
        if self._has_served_adapters:
            warnings.warn(
                "add_lora replaces the adapters that llm.module() came with; to train those further, leave it out",
                RuntimeWarning,
                stacklevel=3,
            )
            self._remove_adapters()
        elif adapted := [site.matrix.name for site in self._sites() if isinstance(site.module, Lora)]:
            raise ValueError(
                f"this module already has adapters, as on {adapted[0]}; call add_lora on a new llm.module()"
            )

    def _remove_adapters(self) -> None:
        for site in self._sites():
            site.put(unwrap(site.module, site.matrix.widths)[0])
        self._has_served_adapters = False


def _as_mask(given: Any) -> Any:
    """A tokenizer's zeros and ones will do. Other numbers may be segment ids, which as a mask would mix documents."""
    mask = given if isinstance(given, jax.Array) else np.asarray(given)
    if mask.dtype == bool:
        return mask
    if isinstance(mask, jax.core.Tracer):
        return mask  # Its values are not known yet: `Forward` gives NaN for any but 0 and 1.
    if (others := np.setdiff1d(np.asarray(mask), [0, 1])).size:
        raise ValueError(
            f"mask holds {others[-1]}; it must be 1 for real tokens and 0 for padding. Give documents' numbers as"
            " segment_ids"
        )
    return mask != 0
