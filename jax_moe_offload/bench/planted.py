"""Drafts that are right as often as is asked for, whatever the weights. They are copied from a known answer."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.engine.drafter import Drafter, Offer
from jax_moe_offload.engine.programs import Programs
from jax_moe_offload.engine.runner import Lineup, Runner
from jax_moe_offload.engine.sequence import Request, Sequence
from jax_moe_offload.engine.state import CHOICE_TOKENS
from jax_moe_offload.ops.drafts import MOST_DRAFTS


class _Script(NamedTuple):
    """What is planted for one request, by position."""

    drafts: Any
    is_wrong: Any
    choices: Any  # [positions, 2, layers, top_k], or None: the request's own, and those of another of its tokens


class PlantedDrafter(Drafter):
    """A draft layer runs in full before its drafts are replaced. The drafter must learn the acceptance rate itself.

    If the routing is forced, a draft that will be rejected gets that of another token. Otherwise it would fetch the
    very experts that the next step needs.
    """

    def __init__(
        self,
        programs: Programs,
        acceptance: float,
        most: int | None = None,
        weighs: bool | None = None,
        runs_layer: bool = True,
    ) -> None:
        super().__init__(programs, most, weighs)
        self._acceptance, self._random = acceptance, np.random.default_rng(0)
        self._runs_layer = runs_layer and programs.decoder.draft is not None
        self._scripts: dict[Request, _Script] = {}
        self._misrouted: set[Sequence] = set()
        self._on_device = functools.cache(lambda number: programs.model.pool.replicate(np.int32(number)))

    def expect(self, answers: Mapping[Request, list[int]]) -> None:
        """Call it before these requests run."""
        programs, self._scripts = self._programs, {}
        length, vocabulary = programs.layout.max_context + MOST_DRAFTS, programs.decoder.vocabulary
        for request, answer in answers.items():
            tokens, choices = np.resize(np.concatenate([request.prompt, answer]), length), None
            is_wrong = self._random.random(length) >= self._acceptance
            if request.choices is not None:
                own = np.maximum(request.choices.astype(np.int32), -1)
                both = np.stack([own, np.roll(own, len(own) // 2, axis=0)], axis=1)
                choices = both.take(np.arange(length), axis=0, mode="wrap")
            script = _Script(((tokens + is_wrong) % vocabulary).astype(np.int32), is_wrong, choices)
            self._scripts[request] = jax.block_until_ready(programs.model.pool.replicate(script))

    def offer(self, sequence: Sequence, most: int) -> Offer:
        if self._runs_layer:
            return super().offer(sequence, most)
        return Offer([self._acceptance ** (1 + ahead) for ahead in range(most)])

    def _lookup_chances(self, sequence: Sequence, most: int) -> list[float]:
        return []

    def draft(self, runner: Runner, lineup: Lineup) -> None:
        runner.draft(lineup)
        for sequence, count in zip(lineup.sequences, lineup.drafts, strict=True):
            if count or sequence in self._misrouted:
                (self._misrouted.add if count else self._misrouted.remove)(sequence)
                cursors, tables = runner.state.cursors, runner.state.tables
                numbers, script = map(self._on_device, (sequence.row, count)), self._scripts[sequence.request]
                drafts, choices = _plant(cursors.drafts, tables.choices, cursors.position, *numbers, script)
                cursors, tables = cursors._replace(drafts=drafts), tables._replace(choices=choices)
                runner.state = runner.state._replace(cursors=cursors, tables=tables)


@functools.partial(jax.jit, donate_argnums=(0, 1))
def _plant(
    drafts: jax.Array, choices: jax.Array, position: jax.Array, row: jax.Array, count: jax.Array, script: _Script
) -> tuple[jax.Array, jax.Array]:
    offsets = jnp.arange(1 + MOST_DRAFTS)
    positions = position[row] + offsets
    if script.choices is not None:
        is_rejected = (jnp.cumsum(script.is_wrong[positions] & (offsets > 0)) > 0) & (offsets <= count)
        choices = choices.at[row, positions % CHOICE_TOKENS].set(
            script.choices[positions, is_rejected.astype(jnp.int32)]
        )
    return drafts.at[row].set(script.drafts[positions[1:]]), choices
