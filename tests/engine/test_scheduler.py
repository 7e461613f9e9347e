"""The scheduler and the prefix cache, with no model. A page of the pretend device holds what was written to it."""

import collections
import inspect
import random

import numpy as np
import pytest

from jax_moe_offload.engine import prefix_cache, scheduler
from jax_moe_offload.engine.prefix_cache import SHORTEST_PREFIX, PrefixCache
from jax_moe_offload.engine.scheduler import Scheduler
from jax_moe_offload.engine.sequence import Request, Sequence

PAGES, PAGE, ROWS, LONGEST = 24, 8, 4, 96


class Machine:
    """Random submits, turns, cancels and failures. An entry of a page is the whole prefix that ends there."""

    def __init__(self, seed, snapshots, cache=PrefixCache, schedule=Scheduler):
        self.random, self.recurrent = random.Random(seed), snapshots is not None
        self.cache = cache(PAGES, PAGE, snapshots)
        self.scheduler = schedule(ROWS, self.cache)
        self.device = [[None] * PAGE for _ in range(PAGES)]
        self.history, self.seen = [[]], collections.Counter()

    def run(self, steps):
        for _ in range(steps):
            self.random.choices([self.submit, self.turn, self.end], [2, 12, 1])[0]()
            self.check()
        while self.scheduler.sequences():
            self.turn()
            self.check()
        assert len(self.cache._free) + len(self.cache._idle) == PAGES and not self.cache._reserved, "leak"
        return self.seen

    def submit(self):
        earlier = self.random.choice(self.history[-6:])
        kept = self.random.choice([len(earlier), self.random.randint(0, len(earlier))])
        prompt = (earlier[:kept] + self.random.choices(range(3), k=self.random.randint(1, 40)))[: LONGEST - 12]
        self.history.append(prompt)
        self.scheduler.add(Sequence(Request(np.array(prompt, np.int32), self.random.randint(1, 12))))

    def end(self):
        if sequences := self.scheduler.sequences():
            sequence, failed = self.random.choice(sequences), self.random.random() < 0.3
            if failed and sequence.row >= 0 and not sequence.token_ids:
                self.write(sequence, sequence.prefilled, None)  # What it had under way is ruined.
            self.seen["cancelled", sequence.row >= 0] += 1
            self.scheduler.finish(sequence, reusable=not failed)

    def turn(self):
        while (admission := self.scheduler.admit()) is not None:
            sequence, match = admission
            if match.tokens % PAGE:
                self.device[sequence.lease.pages[len(match.pages) - 1].index] = list(self.device[match.pages[-1].index])
            if self.recurrent and match.tokens:
                assert match.snapshot == self.tokens(sequence)[: match.tokens], "shared wrongly"
            self.seen["reused", match.tokens > 0, match.tokens % PAGE > 0] += 1
        assert self.scheduler.running or self.scheduler.prefilling or not self.scheduler.waiting, "leak"
        self.seen["waited"] += bool(self.scheduler.waiting)
        if (sequence := self.scheduler.next_prefill()) is not None:
            self.prefill(sequence)
        else:
            for running in self.scheduler.decodable():
                self.cache.grow(running.lease, running.next_position + 1)
                self.write(running, running.next_position, self.tokens(running))
                self.new_token(running)
        self.scheduler.charge(self.random.random(), decode=sequence is None)

    def prefill(self, sequence):
        prompt = self.tokens(sequence)
        end = min(len(prompt), sequence.prefilled + self.random.randint(1, 30))
        for position in range(sequence.prefilled, end):
            self.write(sequence, position, prompt[: position + 1])
        sequence.prefilled = end
        sequence.snapshots |= {end: prompt[:end]} if self.recurrent else {}
        if end < len(prompt):
            return self.scheduler.publish(sequence)
        self.scheduler.start_decoding(sequence)
        self.new_token(sequence)

    def new_token(self, sequence):
        sequence.dispatched += 1
        sequence.token_ids.append(self.random.randrange(3))
        if sequence.dispatched == sequence.request.max_new_tokens:
            self.history.append(list(self.tokens(sequence)))
            self.scheduler.finish(sequence)

    def tokens(self, sequence):
        return (*sequence.request.prompt.tolist(), *sequence.token_ids)

    def write(self, sequence, position, entry):
        self.device[sequence.lease.pages[position // PAGE].index][position % PAGE] = entry

    def check(self):
        active = [*self.scheduler.running, *self.scheduler.prefilling]
        assert len({sequence.row for sequence in active}) == len(active), "shared wrongly"
        for sequence in active:
            tokens = self.tokens(sequence)
            for position in range(len(sequence.cached_ids())):
                found = self.device[sequence.lease.pages[position // PAGE].index][position % PAGE]
                assert found == tokens[: position + 1], "shared wrongly"
        held = {page.index for sequence in active for page in sequence.lease.pages}
        spare = [page.index for page in (*self.cache._free, *self.cache._idle)]
        assert not held & set(spare) and len(set(spare)) == len(spare), "shared wrongly"
        assert len(held) + len(spare) == PAGES, "leak"
        assert len(self.cache._snapshots) <= (self.cache._most_snapshots or 0), "leak"


@pytest.mark.parametrize("snapshots", [None, 5])
def test_no_page_leaks_or_is_shared_wrongly(snapshots):
    seen = sum((Machine(seed, snapshots).run(400) for seed in range(12)), collections.Counter())
    cases = ("reused", True, True), ("reused", True, False), ("cancelled", True), ("cancelled", False), "waited"
    assert all(seen[case] > 3 for case in cases), seen


BUGS = {  # module, right code, wrong code, what the machine says
    "a cancel keeps its pages": (
        scheduler,
        "self.cache.release(sequence.lease)",
        "sequence.token_ids and self.cache.release(sequence.lease)",
        "leak",
    ),
    "a reservation outlives its lease": (prefix_cache, "self._reserved -= lease.reserved", "pass", "leak"),
    "snapshots pile up": (
        prefix_cache,
        "self._snapshots.popitem(last=False)",
        "pass",
        "leak",
    ),
    "a reused page can still be evicted": (prefix_cache, "self._idle.pop(page, None)", "pass", "shared wrongly"),
    "an evicted page stays in the trie": (prefix_cache, "page.parent.children.remove(page)", "pass", "shared wrongly"),
    "a half-filled page is shared": (
        prefix_cache,
        "match.pages[: match.tokens // self._page_tokens]",
        "match.pages",
        "shared wrongly",
    ),
    "a cancel publishes an unread prompt": (
        scheduler,
        "sequence.cached_ids()",
        "sequence.request.prompt",
        "shared wrongly",
    ),
}


@pytest.mark.parametrize(("module", "right", "wrong", "complaint"), BUGS.values(), ids=BUGS)
def test_a_planted_bug_is_caught(module, right, wrong, complaint):
    source, names = inspect.getsource(module), {"__name__": module.__name__}
    assert source.count(right) == 1
    exec(source.replace(right, wrong), names)
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(12):
            Machine(
                seed, 5 if "snapshots" in right else None, names["PrefixCache"], names.get("Scheduler", Scheduler)
            ).run(400)


def sequence_of(tokens, first=0):
    return Sequence(Request(np.arange(first, first + tokens, dtype=np.int32), 100))


def test_a_short_prompt_passes_a_long_one_and_decode_gets_its_share():
    schedule = Scheduler(ROWS, PrefixCache(1000, PAGE, None))
    long, also_long, short = sequence_of(2000), sequence_of(1000, 1), sequence_of(20, 2)
    for sequence in (long, also_long, short):
        schedule.add(sequence)
    assert [schedule.admit().sequence, schedule.admit().sequence, schedule.admit()] == [long, short, None]
    assert {schedule.next_prefill(), schedule.next_prefill()} == {long, short}
    schedule.start_decoding(short)
    seconds = collections.Counter()
    for _ in range(1000):
        decode = schedule.next_prefill() is None
        seconds[decode] += (turn := 0.003 if decode else 0.05)
        schedule.charge(turn, decode)
    assert seconds[True] / seconds.total() == pytest.approx(0.25, abs=0.01)


def test_the_longest_unused_prefix_goes_first_and_from_its_end():
    cache = PrefixCache(8, PAGE, None)

    def use(first, tokens):
        prompt = np.arange(first, first + tokens, dtype=np.int32)
        lease = cache.acquire(prompt, match := cache.match(prompt), tokens)
        cache.grow(lease, tokens)
        cache.publish(lease, prompt)
        cache.release(lease)
        return match.tokens

    assert [use(0, 32), use(100, 24), use(200, 16), use(100, 24)] == [0, 0, 0, 23]
    assert use(0, 32) == 2 * PAGE == SHORTEST_PREFIX


def test_the_spans_of_a_long_prompt_do_not_push_out_the_system_prompt():
    schedule = Scheduler(ROWS, PrefixCache(1000, PAGE, 3))
    schedule.add(sequence := sequence_of(2000))
    schedule.admit()
    sequence.snapshots[30] = "system"
    for sequence.prefilled in range(100, 2000, 100):
        sequence.snapshots[sequence.prefilled] = "span"
        schedule.publish(sequence)
    prompt = sequence.request.prompt
    assert (schedule.cache.match(prompt[:50]).snapshot, schedule.cache.match(prompt).tokens) == ("system", 1900)
