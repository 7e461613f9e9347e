"""The fixed set of programs that serves every request. Lengths, settings and the placement are data to them."""

import time
from collections.abc import Collection, Hashable, Iterable
from typing import Any

import jax

from jax_moe_offload.engine import decode_programs, draft_programs, image_programs, prefill_programs, row_programs
from jax_moe_offload.engine.compiler import Program, compile_all
from jax_moe_offload.engine.layout import Layout, decode_size, nbytes
from jax_moe_offload.engine.sequence import Request
from jax_moe_offload.engine.served import Key, Served
from jax_moe_offload.engine.stretches import find_stretches
from jax_moe_offload.models import Model, Progress
from jax_moe_offload.models.blocks.attention import Attention
from jax_moe_offload.models.blocks.sparse_mlp import SparseMlp
from jax_moe_offload.models.weights import Tree
from jax_moe_offload.ops.pages import PAGE_TOKENS

_MODULES = decode_programs, draft_programs, image_programs, prefill_programs, row_programs
_SOURCES = {name: source for module in _MODULES for name, source in module.SOURCES.items()}


def sampling_keys(requests: Collection[Request], size: int) -> list[Key]:
    """The programs that choose the tokens of a step with these requests."""
    return [
        Key("argmax" if all(request.sampling.is_argmax for request in requests) else "sample", size),
        *[Key("report", size)] * any(request.sampling.logprobs is not None for request in requests),
        *[Key("mask", size)] * any(request.constraint is not None for request in requests),
    ]


def table_key(request: Request) -> Key:
    """The program that sets a row's table. Here `routing` means that it also sends the request's forced choices."""
    return Key("set_table", routing=request.choices is not None and request.max_new_tokens > 1)


def step_keys(requests: Collection[Request], size: int) -> list[Key]:
    return [Key("decode", size, routing=any(request.routing for request in requests)), *sampling_keys(requests, size)]


class Programs(Served):
    """`programs[key]` is compiled at its first use, unless `compile` has been asked for it."""

    def __init__(self, model: Model, layout: Layout) -> None:
        super().__init__(model, layout)
        # The seconds spent compiling so far, and when the present compilation began.
        self._paused: tuple[float, float | None] = 0.0, None
        self._compiled: dict[Key, Program] = {}
        self.seconds_for_a_step = 0.0  # roughly how long one more size of decode step takes to compile
        self.kinds = self._kinds()
        state_bytes = self.segments * max(map(nbytes, self.snapshot_shapes))
        self.stretches = find_stretches(self.kinds[:-1], state_bytes) if self.binding.gpu else {}
        self.sparse_layers = {at for at, layer in enumerate(self.decoder.layers) if isinstance(layer.mlp, SparseMlp)}
        mixers = enumerate(layer.mixer for layer in self.decoder.layers)
        self.window_layers = {at for at, mixer in mixers if isinstance(mixer, Attention) and mixer.softmax.window}

    def __getitem__(self, key: Key) -> Program:
        if key not in self._compiled:
            self.compile([key], lambda *_: None)
        return self._compiled[key]

    def can_serve(self, model: Model) -> bool:
        """Whether this model's weights differ from the present ones only in their values."""
        return _signature(model.weights) == _signature(self.model.weights)

    def serve(self, model: Model) -> None:
        """Keeps the programs for a model that they `can_serve`. None of them may be running."""
        self._take(model)
        leaves = jax.tree.leaves(self.weights)
        self._compiled = {key: program.with_weights(leaves) for key, program in self._compiled.items()}

    def clock(self) -> float:
        """Seconds that do not count the time spent compiling."""
        seconds, since = self._paused
        return (since or time.perf_counter()) - seconds

    def missing(self, keys: Iterable[Key]) -> list[Key]:
        return [key for key in dict.fromkeys(keys) if key not in self._compiled]

    def compile(self, keys: Iterable[Key], progress: Progress) -> None:
        if not (missing := self.missing(keys)):
            return
        seconds, started = self._paused = self._paused[0], time.perf_counter()
        try:
            sources = [_SOURCES[key.name](self, key) for key in missing]
            self._compiled.update(zip(missing, compile_all(sources, self.handle.sharding, progress), strict=True))
            if steps := sum(key.name in ("decode", "chunk") for key in missing):
                self.seconds_for_a_step = (time.perf_counter() - started) / steps
        finally:
            self._paused = seconds + time.perf_counter() - started, None

    def every_key(self) -> list[Key]:
        """The programs that `warm_up` compiles, the slowest first."""
        layout, steps = self.layout, ("decode", "sample", "argmax", "report", "mask")
        return [
            *(Key(name, size) for name in steps for size in layout.decode_sizes),
            *self.prefill_keys(layout.span_sizes),
            *(Key("head", size) for size in (1, PAGE_TOKENS)),
            *map(Key, ("score", "set_batch", "set_bias")),
            *(key for size in layout.decode_sizes[:-1] for key in self.draft_keys(size)),
            *self.image_keys(),
        ]

    def draft_keys(self, sequences: int) -> list[Key]:
        """The programs that write the drafts of so many sequences."""
        if not self.layout.drafts:
            return []
        return [Key("guess"), Key("draft", decode_size(sequences))] if self.decoder.draft else [Key("guess")]

    def image_keys(self) -> list[Key]:
        if (tower := self.decoder.vision) is None or self.model.vision_weights is None:
            return []
        kinds = sorted({self.kinds[layer] for layer in self.window_layers if tower.looks_ahead})
        ahead = (Key(name, layer=kind) for kind in kinds for name in ("chunk_ahead", "chunk_keys"))
        return [*ahead, *map(Key, image_programs.SOURCES)]

    def prefill_keys(self, span_sizes: Iterable[int], routing: bool = False) -> list[Key]:
        kinds, cache = sorted(set(self.kinds)), self.shapes.cache
        stretches = [] if routing else self.stretches.values()
        return [
            *(Key("stretch", len(own), own.start) for own in stretches),
            *(self.chunk_key(kind, routing) for kind in kinds),
            *(
                Key("read_segment", len(own), own.start)
                for own in stretches
                if any(cache[at].rows is not None for at in own)
            ),
            *[Key("follow_chunk")] * bool(self.decoder.draft),
            *(Key("experts", size) for size in span_sizes),
            *(Key("read_segment", 1, kind) for kind in kinds if kind < len(cache) and cache[kind].rows is not None),
            *map(Key, ("allocate", "start_row", "set_table", "set_addresses", "embed")),
        ]

    def chunk_key(self, layer: int, routing: bool) -> Key:
        return Key("chunk", layer=self.kinds[layer], routing=routing and layer in self.sparse_layers)

    def _kinds(self) -> list[int]:
        """For each layer's `chunk_step`, the first layer that differs only in the values of its weights."""
        layers, first = self.decoder.layers, dict[Hashable, int]()

        def kind(index: int, last: Tree, own: Tree) -> Hashable:
            parts = [getattr(layers[index - 1], part) for part in last], [getattr(layers[index], part) for part in own]
            return *map(tuple, parts), index == len(layers), *_signature((last, own))

        return [first.setdefault(kind(index, *weights), index) for index, weights in enumerate(self.chunk_weights)]


def _signature(weights: Tree) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten(weights)
    return structure, *((array.shape, array.dtype) for array in leaves)
