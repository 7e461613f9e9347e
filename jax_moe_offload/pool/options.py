"""A pool's options other than its budget and policy, checked once."""

import dataclasses
import numbers
import os

import jax

from jax_moe_offload.native import core
from jax_moe_offload.placement.options import check_count
from jax_moe_offload.sizes import parse_size

MOST_THREADS = 1024


@dataclasses.dataclass(frozen=True)
class Options:
    """See `ExpertPool`."""

    misses: str
    host: str
    host_memory: int | str | None
    threads: int
    timeout: float
    layers: int | None
    grouped_uploads: bool
    device: jax.Device
    cpu_tier: str = dataclasses.field(default_factory=lambda: os.environ.get("JMO_CPU_TIER") or core.cpu_tiers()[0])

    def __post_init__(self) -> None:
        _check_choice("misses", self.misses, list(core.Misses.__members__))
        _check_choice("host", self.host, list(core.Host.__members__))
        _check_choice("JMO_CPU_TIER", self.cpu_tier, core.cpu_tiers())
        check_count("threads", self.threads, 1, MOST_THREADS)
        if not isinstance(self.grouped_uploads, bool):
            raise ValueError(f"grouped_uploads={self.grouped_uploads!r} is not a switch; give True or False")
        if self.layers is not None:
            check_count("layers", self.layers, 1, 65_535)
        if not (isinstance(self.timeout, numbers.Real) and 0 < self.timeout <= 1e6):
            raise ValueError(f"timeout={self.timeout!r} is not a time limit; give seconds, above 0 and up to 1e6")
        if self.host_memory is not None:
            parse_size("host_memory", self.host_memory)
            if self.host != "disk":
                raise ValueError(
                    f'host_memory={self.host_memory!r} sizes the cache of host="disk"; set that, or drop it'
                )


def _check_choice(name: str, value: object, choices: list[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name}={value!r} is not available; use one of {choices}")
