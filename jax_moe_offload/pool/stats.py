"""A pool's counters."""

import dataclasses

from jax_moe_offload.sizes import format_size


@dataclasses.dataclass(frozen=True)
class Stats:
    """Totals since the pool started, over the calls that have run. `after - before` gives those of an interval."""

    hits: int = 0  # choices (one of a token's experts) that found their expert in a slot
    misses: int = 0
    cpu_experts: int = 0  # missed experts computed on the CPU, once for each call
    uploads: int = 0  # and those sent across the bus
    swaps: int = 0  # published
    failed_swaps: int = 0
    bytes_uploaded: int = 0
    bytes_swapped: int = 0  # in both directions
    bytes_read: int = 0  # from disk
    copies: int = 0  # that hosted calls queued; a captured call's kernels read host memory instead
    waits: int = 0  # by the host, for those copies
    bus_wait_seconds: float = 0.0  # in those waits
    cpu_wait_seconds: float = 0.0  # that captured calls spent waiting for the CPU workers
    hosted_calls: int = 0  # each of which synchronised its stream once
    lost_calls: int = 0  # that the policy never saw, because `step()` came too seldom

    @property
    def hit_rate(self) -> float:
        return self.hits / (self.hits + self.misses) if self.hits else 0.0

    def __add__(self, other: "Stats") -> "Stats":
        return Stats(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def __sub__(self, before: "Stats") -> "Stats":
        return Stats(**{name: value - getattr(before, name) for name, value in vars(self).items()})

    def __str__(self) -> str:
        rows = {"hit rate": f"{self.hit_rate:.1%}"}
        for name, value in vars(self).items():
            text = format_size(value) if name.startswith("bytes") else f"{value:,}"
            rows[name.removesuffix("_seconds").replace("_", " ")] = f"{value:.3f} s" if "seconds" in name else text
        return "\n".join(f"{name:<16}{text:>14}" for name, text in rows.items())
