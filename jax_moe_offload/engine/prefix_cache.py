"""Who holds each page of the KV cache, and which prefixes can be reused. `Residence` says where they are.

Whole pages of prompts form a trie: a page hangs below the one before it in its sequence. A request shares those that
its prompt begins with. Pages that nobody holds stay until their room is needed, and then the longest unused goes first.
What decode wrote is never shared, since it rounds differently.

State that is kept by row, such as a delta net's, cannot be rewound. A model with such state resumes only at a snapshot.
"""

import collections
import dataclasses
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jax_moe_offload.engine.residence import Page, Residence


class Match(NamedTuple):
    """The cached prefix of a prompt."""

    tokens: int = 0  # that need no prefill
    pages: tuple[Page, ...] = ()  # that hold them
    snapshot: Any = None
    common: int = 0  # tokens that an earlier sequence began with too, whether or not they can be resumed from
    scores: Any = None  # for a request that scores its prompt: the first `tokens` rows of that


@dataclasses.dataclass(eq=False)
class Lease:
    """The pages that one sequence holds."""

    pages: list[Page] = dataclasses.field(default_factory=list)
    most: int = 0  # the most pages that it may come to hold
    pinned: bool = False  # Its pages are on the device, and stay there.


class PrefixCache:
    def __init__(self, residence: Residence, page_tokens: int, snapshots: int | None) -> None:
        """`snapshots` is how many to keep, or None for a model that needs none."""
        self.residence = residence
        self.page_tokens, self._most_snapshots = page_tokens, snapshots
        self._root = Page()
        self._leases: set[Lease] = set()
        self._snapshots: collections.OrderedDict[bytes, Any] = collections.OrderedDict()  # by their tokens

    def match(self, prompt: np.ndarray, scored: bool = False) -> Match:
        """The longest prefix that can be reused. It never includes the last token, whose logits are needed.

        With `scored`, only pages with scores count. The last of them is read again, to score the token after it.
        """
        pages = self.longest_path(prompt if scored else prompt[:-1], scored)
        tokens = common = max(len(pages) - scored, 0) * self.page_tokens
        snapshot = None
        if self._most_snapshots is not None:
            snapshots = self.snapshots_of(prompt[:common])
            snapshot = snapshots.get(tokens := max(snapshots, default=0))
        scores = np.concatenate([page.scores for page in pages])[1 : tokens + 1] if scored and tokens else None
        return Match(tokens, pages[: tokens // self.page_tokens], snapshot, common, scores)

    def acquire(self, prompt: np.ndarray, match: Match, positions: int, most: int) -> Lease | None:
        """Pages for `positions` tokens, which begin with those of `match`. None if there is no room now.

        The lease may grow to `most` tokens.
        """
        shared = list(match.pages)
        new = [Page() for _ in range(self._pages_for(positions) - len(shared))]
        lease = Lease(shared, self._pages_for(most))
        if not self._has_room(lease, len(new)):
            return None
        lease.pages, lease.pinned = shared + new, True
        self._leases.add(lease)
        self.residence.hold(lease.pages)
        self.residence.pin(lease.pages)
        if lengths := sorted(self.snapshots_of(prompt[: match.tokens])):
            # The first is probably at a system prompt, which a long chat should not push out.
            self.renew_snapshot(prompt[: lengths[0]])
            self.renew_snapshot(prompt[: lengths[-1]])
        return lease

    def may_grow(self, lease: Lease, positions: int) -> bool:
        """Whether it could cover so many tokens once others had made room on the device."""
        return self._can_all_finish(lease, max(0, self._pages_for(positions) - len(lease.pages)))

    def grow(self, lease: Lease, positions: int) -> bool:
        """Makes the lease cover so many tokens, on the device, unless there is no room now."""
        new = [Page() for _ in range(self._pages_for(positions) - len(lease.pages))]
        if lease.pinned and not new:
            return True
        if not self._has_room(lease, len(new)):
            return False
        lease.pages += new
        self.residence.hold(new)
        self.residence.pin(new if lease.pinned else lease.pages)
        lease.pinned = True
        return True

    def set_aside(self, lease: Lease) -> None:
        """Lets its pages move to RAM, until it grows again."""
        self.residence.unpin(lease.pages)
        lease.pinned = False

    def publish(self, lease: Lease, tokens: np.ndarray, scores: np.ndarray | None = None) -> None:
        """Lets others reuse the whole pages of the lease's first `tokens`. `scores` start at the second token."""
        parent, size = self._root, self.page_tokens
        for page, end in zip(lease.pages, range(size, len(tokens) + 1, size), strict=False):
            if page.parent is None:
                page.tokens, page.parent = tokens[end - size : end].tobytes(), parent
                page.scores = None if scores is None else scores.take(range(end - size - 1, end - 1), 0, mode="clip")
                parent.children.append(page)
            parent = page

    def keep_snapshot(self, tokens: np.ndarray, snapshot: Any, first_to_go: bool) -> None:
        """Stores a snapshot. Those after each span of a long prompt are `first_to_go`, or would evict all others."""
        key = tokens.tobytes()
        if key not in self._snapshots and len(self._snapshots) == self._most_snapshots:
            self._snapshots.popitem(last=False)
        self._snapshots[key] = snapshot
        self._snapshots.move_to_end(key, last=not first_to_go)

    def renew_snapshot(self, tokens: np.ndarray) -> None:
        """Marks this prefix's snapshot as just used, if it has one.

        Otherwise a long run of tool calls would push out the snapshot at their question, which the next turn needs.
        """
        if (key := tokens.tobytes()) in self._snapshots:
            self._snapshots.move_to_end(key)

    def snapshots_of(self, tokens: np.ndarray) -> dict[int, Any]:
        """The snapshots of the prefixes of `tokens`, by their lengths."""
        whole = tokens.tobytes()
        return {len(key) // tokens.itemsize: own for key, own in self._snapshots.items() if whole.startswith(key)}

    def release(self, lease: Lease) -> None:
        if lease.pinned:
            self.set_aside(lease)
        self._leases.remove(lease)
        self.residence.release(lease.pages)
        lease.pages = []

    def longest_path(self, tokens: np.ndarray, scored: bool = False) -> tuple[Page, ...]:
        """The pages in the trie that these tokens begin with."""
        ends, size = [self._root], self.page_tokens
        for start in range(0, len(tokens), size):  # A page that is read again leaves a twin, so several may match.
            own = tokens[start : start + size].tobytes()
            found = [page for parent in ends for page in parent.children if page.tokens == own]
            if not (found := [page for page in found if not scored or page.scores is not None]):
                break
            ends = found
        page, path = ends[0], []
        while page.parent is not None:
            path.append(page)
            page = page.parent
        return tuple(reversed(path))

    def _has_room(self, lease: Lease, new: int) -> bool:
        to_pin = new + (0 if lease.pinned else sum(not page.pins for page in lease.pages))
        return self.residence.pinned + to_pin <= self.residence.room and self._can_all_finish(lease, new)

    def _can_all_finish(self, lease: Lease, new: int) -> bool:
        """Whether, with `new` more pages here, the largest lease can still grow to its end, on the device and in RAM.

        Once that lease ends, the same holds for the next largest. So no request is recomputed, or waits for ever.
        """
        residence, leases = self.residence, self._leases | {lease}
        held = residence.held + new + (0 if lease in self._leases else sum(not page.holders for page in lease.pages))
        largest = max(len(own.pages) + new * (own is lease) for own in leases)
        in_the_end = held - largest + max(own.most for own in leases)
        return (
            in_the_end <= residence.most_on_device + residence.most_in_ram
            and held <= residence.room + residence.most_in_ram
        )

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)


def common_length(first: ArrayLike, second: ArrayLike) -> int:
    """The length of the prefix that two lists of tokens share."""
    one, other = np.asarray(first), np.asarray(second)
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())
