"""How much RAM a pool may still take. The system counts only what is filled, so open pools declare the rest."""

from jax_moe_offload.native import lifetime, machine
from jax_moe_offload.native.lifetime import RamClaim


def free_ram(wanted: int, own: RamClaim | None = None, margin: int = 0) -> int:
    """What the pool with the claim `own`, or a new one, can have in all while `margin` stays available.

    If that is less than `wanted`, pools that nothing refers to are freed first.
    """
    if (free := _free_ram(own, margin)) >= wanted or all(claim is own for claim in lifetime.ram_claims()):
        return free
    lifetime.close_unreachable()
    return _free_ram(own, margin)


def _free_ram(own: RamClaim | None, margin: int) -> int:
    others = [claim for claim in lifetime.ram_claims() if claim is not own]
    unfilled = sum(max(0, claim.planned - claim.filled) for claim in others)
    unclaimed = machine.usable_memory() - sum(claim.planned for claim in others)
    return max(0, min(unclaimed, machine.available_memory() - unfilled - margin + (own.filled if own else 0)))
