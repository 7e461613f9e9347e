"""Which layers `add_lora` adapts."""

from collections.abc import Iterable

import jax

from jax_moe_offload.checkpoint.index import plain_name
from jax_moe_offload.checkpoint.naming import Naming, is_router
from jax_moe_offload.models.variables import Site
from jax_moe_offload.models.weights import Tree

ALL_LINEAR = "all-linear"
_NO_LAYER = "_compress_gate.weight"  # In GLM-5.3 it is no `nn.Linear`, so PEFT could not load an adapter for it.


def choose_layers(targets: str | Iterable[str] | None, sites: list[Site], described: Tree, naming: Naming) -> set[str]:
    """The names of their matrices. As in PEFT, a target is the end of a layer's name in the checkpoint."""
    layers = {
        name: naming.of_module(name, shape[0]).name.removesuffix(".weight")
        for site in sites
        for name, shape in site.matrix.parts
        if not name.endswith(_NO_LAYER)
    }
    if targets is None:
        mixers = jax.tree.leaves([layer.get("mixer") for layer in described["layers"]])
        return {name for weight in mixers for name, _ in weight.parts if name in layers}
    if targets == ALL_LINEAR:
        return {name for name, module in layers.items() if not is_router(module)}
    wanted = [targets] if isinstance(targets, str) else list(targets)
    chosen = set()
    for target in wanted or [""]:
        found = {name for name, module in layers.items() if _ends_with(module, target)}
        if not found:
            choices = sorted({module.rpartition(".")[2] for module in layers.values()})
            raise ValueError(
                f"the target {target!r} names no layer that can take an adapter; choose from {', '.join(choices)}, or"
                f" give {ALL_LINEAR!r}. Routed experts, kv_b_proj, o_a_proj, the embedding and the head take none"
            )
        chosen |= found
    return chosen


def _ends_with(module: str, target: str) -> bool:
    spellings = module, plain_name(f"{module}.weight").removesuffix(".weight")
    return any(f".{spelling}".endswith(f".{target}") for spelling in spellings)
