"""Times speculative decoding. The acceptance rate is set in advance, so random weights will do."""

from typing import Any, NamedTuple

from jax_moe_offload.bench.driver import Driver
from jax_moe_offload.bench.planted import PlantedDrafter
from jax_moe_offload.bench.rows import Row
from jax_moe_offload.engine.drafter import Drafter
from jax_moe_offload.engine.layout import decode_size
from jax_moe_offload.engine.programs import step_keys
from jax_moe_offload.engine.sequence import Request

ACCEPTANCES = 0.8, 0.0
_WIDEST_STEP = 4

Batches = list[list[Request]]


class _Totals(NamedTuple):
    seconds: float
    tokens: int  # after each answer's first
    drafted: int
    accepted: int

    @property
    def steps(self) -> int:
        """Of all sequences."""
        return self.tokens - self.accepted


class _Comparison:
    """Runs the same batches without drafts and with them. The first of several warms up, and is not scored."""

    def __init__(self, plain: Driver, drafting: Driver, batches: Batches) -> None:
        self._drafting, self._answers = drafting, dict[Request, list[int]]()
        plain.compile(batches, lambda *_: None)
        self.without = self._run(plain, None, batches)
        programs, sequences = drafting.programs, len(batches[0])
        drafting.compile(batches, lambda *_: None)
        most = decode_size(sequences * (1 + programs.layout.drafts))
        sizes = [size for size in programs.layout.decode_sizes if size <= most]
        keys = [key for size in sizes if size >= sequences for key in step_keys(batches[0], size)]
        keys += [key for size in sizes[:-1] if size < 2 * sequences for key in programs.draft_keys(size)]
        programs.compile(keys, lambda *_: None)

    def planted(self, acceptance: float, batches: Batches, **options: Any) -> _Totals:
        drafter = PlantedDrafter(self._drafting.programs, acceptance, **options)
        drafter.expect(self._answers)
        return self._run(self._drafting, drafter, batches)

    def rate(self, acceptance: float, batches: Batches) -> Row:
        totals = self.planted(acceptance, batches)
        return {
            "planted_acceptance": acceptance,
            "ms_per_token": 1e3 * totals.seconds / totals.tokens,
            "speedup": self.without.seconds / totals.seconds,
            "tokens_per_step": totals.tokens / totals.steps,
            "drafts_per_step": totals.drafted / totals.steps,
        }

    def _run(self, driver: Driver, drafter: Drafter | None, batches: Batches) -> _Totals:
        driver.programs.serve(driver.programs.model)  # A pool lists the weights of one model at a time.
        runs = list(driver.decode_in_turn(batches, drafter))
        for sequence in (sequence for sequences, _ in runs for sequence in sequences):
            if self._answers.setdefault(sequence.request, sequence.token_ids) != sequence.token_ids:
                raise RuntimeError("an answer's tokens differ with drafts")
        runs = runs[1:] or runs
        scored = [sequence for sequences, _ in runs for sequence in sequences]
        counts = ((len(own.token_ids) - 1, own.drafted_tokens, own.accepted_tokens) for own in scored)
        return _Totals(sum(seconds for _, seconds in runs), *map(sum, zip(*counts, strict=True)))


def measure_drafts(plain: Driver, drafting: Driver, batches: Batches) -> Row:
    """For single requests, it also times steps of a few tokens, without the draft layer's passes."""
    comparison, sequences = _Comparison(plain, drafting, batches), len(batches[0])
    rates = [comparison.rate(acceptance, batches) for acceptance in ACCEPTANCES]
    widths = range(min(_WIDEST_STEP, 1 + drafting.programs.layout.drafts) if sequences == 1 else 0)
    steps = [comparison.planted(1, batches[-2:], most=most, weighs=False, runs_layer=False) for most in widths]
    plain.programs.serve(plain.programs.model)
    return {
        "sequences": sequences,
        "ms_per_token": 1e3 * comparison.without.seconds / comparison.without.tokens,
        "draft_layer": drafting.programs.decoder.draft is not None,
        "planted": rates,
        "ms_per_step": [1e3 * totals.seconds / totals.steps for totals in steps],
    }
