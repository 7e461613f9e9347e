"""The row of speculative decoding. Its acceptance is planted, so it shows what the engine makes of a given rate."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax_moe_offload.bench.driver import Driver
from jax_moe_offload.bench.planted import PlantedDrafter
from jax_moe_offload.bench.rows import Row
from jax_moe_offload.engine.drafter import Drafter
from jax_moe_offload.engine.programs import step_keys
from jax_moe_offload.engine.sequence import Request

ACCEPTANCES = 0.8, 0.0
_WIDEST_STEP, _STEP_TOKENS = 4, 96


@dataclasses.dataclass
class _Totals:
    seconds: float = 0.0
    tokens: int = 0  # after each answer's first
    drafted: int = 0
    accepted: int = 0

    @property
    def steps(self) -> int:
        return self.tokens - self.accepted


def measure_drafts(plain: Driver, drafting: Driver, requests: Sequence[Request]) -> Row:
    """Each way runs all the requests. The first of several only lets the placement and the drafter settle."""
    programs, answers = drafting.programs, dict[Request, list[int]]()
    drafting.compile([[request] for request in requests], lambda *_: None)
    sizes = [size for size in programs.layout.decode_sizes if size <= 1 + programs.layout.drafts]
    programs.compile(
        [*(key for size in sizes for key in step_keys(requests, size)), *programs.draft_keys(1)], lambda *_: None
    )

    def run(driver: Driver, drafter: Drafter | None, requests: Sequence[Request]) -> _Totals:
        totals = _Totals()
        for index, request in enumerate(requests):
            if index == 1:
                totals = _Totals()
            with driver.start([request], drafter=drafter) as own:
                totals.seconds += own.finish().sum()
            (sequence,) = own.sequences
            if answers.setdefault(request, sequence.token_ids) != sequence.token_ids:
                raise RuntimeError("an answer's tokens differ with drafts")
            totals.tokens += len(sequence.token_ids) - 1
            totals.drafted += sequence.drafted_tokens
            totals.accepted += sequence.accepted_tokens
        return totals

    def planted(acceptance: float, requests: Sequence[Request], **options: Any) -> _Totals:
        drafter = PlantedDrafter(programs, acceptance, **options)
        drafter.expect({request: answers[request] for request in requests})
        return run(drafting, drafter, requests)

    without, rates = run(plain, None, requests), []
    programs.serve(programs.model)  # A pool lists the weights of one model at a time.
    for acceptance in ACCEPTANCES:
        totals = planted(acceptance, requests)
        rates.append(
            {
                "planted_acceptance": acceptance,
                "ms_per_token": 1e3 * totals.seconds / totals.tokens,
                "speedup": without.seconds / totals.seconds,
                "tokens_per_step": totals.tokens / totals.steps,
                "drafts_per_step": totals.drafted / totals.steps,
            }
        )
    short = [
        dataclasses.replace(own, max_new_tokens=min(own.max_new_tokens, 1 + _STEP_TOKENS)) for own in requests[-2:]
    ]
    answers |= {own: answers[whole][: own.max_new_tokens] for own, whole in zip(short, requests[-2:], strict=True)}
    steps = [
        planted(1, short, most=most, weighs=False, runs_layer=False) for most in range(min(_WIDEST_STEP, sizes[-1]))
    ]
    plain.programs.serve(plain.programs.model)
    return {
        "ms_per_token": 1e3 * without.seconds / without.tokens,
        "draft_layer": programs.decoder.draft is not None,
        "planted": rates,
        "ms_per_step": [1e3 * totals.seconds / totals.steps for totals in steps],
    }
