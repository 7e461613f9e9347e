"""Decides which sequences run, and whose turn it is. It knows nothing of the model or the device.

A sequence is admitted once it can have a row and pages for its prompt, and takes more pages as it goes. When they run
out, the youngest is set aside: it keeps its row, and its pages may move to RAM. None is ever computed again.
"""

import collections
import itertools
from typing import NamedTuple

from jax_moe_offload.engine.prefix_cache import Match, PrefixCache, common_length
from jax_moe_offload.engine.sequence import Sequence

_LOOK_AHEAD = 16  # how many waiting prompts `admit` searches for a short one
SHORTER = 4  # Prompts pass another only if they are this many times shorter than what is left of that one.


class Admission(NamedTuple):
    sequence: Sequence
    match: Match


class Scheduler:
    def __init__(self, rows: int, cache: PrefixCache, growth: int, span: int) -> None:
        """A sequence takes pages for `growth` tokens at a time, and one span reads prompts of `span` tokens in all."""
        self.waiting: collections.deque[Sequence] = collections.deque()
        self.prefilling: list[Sequence] = []
        self.running: list[Sequence] = []
        self.set_aside: list[Sequence] = []
        self.cache, self._growth, self._span = cache, growth, span
        self.decode_share = 0.25  # of the time, while prompts are being read
        self._free_rows = list(reversed(range(rows)))
        self._decode_credit = 0.0  # seconds
        self._may_admit = False  # whether anything that could let a sequence in has happened since the last refusal

    def sequences(self) -> list[Sequence]:
        return [*self.running, *self.prefilling, *self.set_aside, *self.waiting]

    def counts(self) -> tuple[int, int]:
        """How many sequences run, and how many wait for a row or for pages. Any thread may ask."""
        return len(self.running) + len(self.prefilling), len(self.set_aside) + len(self.waiting)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        self._may_admit = True

    def set_room(self, pages: int) -> None:
        """Sets how many pages the device has room for now."""
        self._may_admit |= pages > self.cache.residence.room
        self.cache.residence.room = pages

    def resume(self) -> Sequence | None:
        """Brings back a sequence that was set aside, if one fits. Its pages get new numbers. Call it before `admit`."""
        for sequence in self.set_aside if self._may_admit else ():
            if self.cache.grow(sequence.lease, self._end(sequence, sequence.next_position)):
                self.set_aside.remove(sequence)
                self.running.append(sequence)
                return sequence
        return None

    def grow(self, sequence: Sequence) -> bool:
        """Gives a running sequence the pages from its next position on, or sets it aside."""
        end = self._end(sequence, sequence.next_position)
        while not self.cache.grow(sequence.lease, end):
            youngest = max(self.running, key=lambda other: other.submitted)
            victim = youngest if self.cache.may_grow(sequence.lease, end) else sequence
            self.running.remove(victim)
            self.cache.set_aside(victim.lease)
            self.set_aside = sorted([*self.set_aside, victim], key=lambda other: other.submitted)
            self._may_admit = True
            if victim is sequence:
                return False
        return True

    def _end(self, sequence: Sequence, position: int) -> int:
        """The position up to which a sequence at `position` needs pages: the next step of growth, or its end."""
        return min(position - position % self._growth + self._growth, sequence.request.positions)

    def admit(self) -> Admission | None:
        """Admits the next prompt, if one span can read it with the others. A short one may also overtake a long one."""
        unread = [sequence.unread for sequence in self.prefilling]
        candidates = self.waiting if self._may_admit and self._free_rows and not self.set_aside else ()
        for place, sequence in enumerate(list(itertools.islice(candidates, _LOOK_AHEAD if unread else 1))):
            request = sequence.request
            match = self.cache.match(request.keys, bool(request.readout)) if request.uses_prefix_cache else Match()
            total, longest = sum(unread) + len(request.prompt) - match.tokens, max(unread, default=0)
            shares_pass, passes = not place and total <= self._span, SHORTER * (total - longest) <= longest
            if unread and (not (shares_pass or passes) or self._will_find_more(sequence, match)):
                continue
            end = self._end(sequence, len(request.prompt))
            if (lease := self.cache.acquire(request.keys, match, end, request.positions)) is not None:
                for point in request.resume_points or ():
                    self.cache.renew_snapshot(request.keys[: point - point % self.cache.page_tokens])
                sequence.lease, sequence.row = lease, self._free_rows.pop()
                sequence.cached_tokens = sequence.prefilled = match.tokens
                self.waiting.remove(sequence)
                self.prefilling.append(sequence)
                return Admission(sequence, match)
        self._may_admit = False
        return None

    def _will_find_more(self, sequence: Sequence, match: Match) -> bool:
        """Whether this prompt could reuse more pages by waiting for a prompt that is being read."""
        request, size = sequence.request, self.cache.page_tokens
        others = (other.request for other in self.prefilling if other.request.uses_prefix_cache)
        shared = (common_length(request.keys[:-1], other.keys) for other in others if request.uses_prefix_cache)
        return max(shared, default=0) // size - bool(request.readout) > match.tokens // size

    @property
    def is_prefills_turn(self) -> bool:
        return bool(self.prefilling) and not (self._decode_credit > 0 and self.decodable())

    def charge(self, seconds: float, decode: bool) -> None:
        """Counts a turn's time towards the shares of decode and prefill."""
        contested = self.prefilling and self.running
        self._decode_credit = self._decode_credit + seconds * (self.decode_share - decode) if contested else 0.0

    def decodable(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.dispatched < sequence.request.max_new_tokens]

    def start_decoding(self, sequence: Sequence) -> None:
        self.prefilling.remove(sequence)
        self.running.append(sequence)
        self._may_admit = True

    def finish(self, sequence: Sequence) -> None:
        """Frees what the sequence holds, wherever it has got to."""
        for group in (self.running, self.prefilling, self.set_aside, self.waiting):
            if sequence in group:
                group.remove(sequence)
        sequence.done = self._may_admit = True
        if sequence.row >= 0:
            self.cache.release(sequence.lease)
            self._free_rows.append(sequence.row)
        sequence.snapshots.clear()

    def publish(self, sequence: Sequence) -> None:
        """Offers as much of its prompt as has been read, and its snapshots, to later requests."""
        tokens, self._may_admit = sequence.request.keys[: sequence.prefilled], True
        if sequence.request.uses_prefix_cache:
            self.cache.publish(sequence.lease, tokens, sequence.readout)
            for length, snapshot in sequence.snapshots.items():
                ends_span = (length - sequence.cached_tokens) % self._span == 0
                midway = ends_span and sequence.unread > self.cache.page_tokens
                self.cache.keep_snapshot(tokens[:length], snapshot, first_to_go=midway)
        sequence.snapshots.clear()
