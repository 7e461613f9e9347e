"""Flags that several commands share. Each is named after the argument that it sets."""

import os
from typing import Any

from absl import flags as absl_flags
from absl.flags import FlagValues

from jax_moe_offload.store.packed import QUANTIZE


def define_pool_flags(flags: FlagValues) -> None:
    """Defines the options of `ExpertPool` other than its budget, which a command may want to sweep."""
    for name, description in (
        ("misses", "Route for experts without a slot: auto (the default), cpu, upload or numpy."),
        ("policy", "Which experts get the slots: adaptive (the default), threshold, lru or static."),
        ("host", "Where experts live off the GPU: all (the default), offloaded or disk."),
        ("host_memory", "RAM for cached experts with --host=disk, such as 16GiB."),
        ("profile", "A saved profile to start the placement from."),
    ):
        absl_flags.DEFINE_string(name, None, description, flag_values=flags)
    absl_flags.DEFINE_integer("threads", None, "CPU workers. By default they follow the cores.", flag_values=flags)
    absl_flags.DEFINE_float("timeout", None, "Seconds without progress before a layer call fails.", flag_values=flags)


def pool_options(flags: FlagValues) -> dict[str, Any]:
    """The flags of `define_pool_flags` that were given, as keyword arguments."""
    return _given(flags, "misses", "policy", "host", "host_memory", "profile", "threads", "timeout")


def define_budget_flags(flags: FlagValues) -> None:
    """Defines the ways to tell `load` how much of the GPU to use."""
    for name, description in (
        ("gpu_memory", "GPU memory for everything, such as 20GiB. By default, what the card has."),
        ("expert_memory", "GPU memory for slots and staging alone."),
    ):
        absl_flags.DEFINE_string(name, None, description, flag_values=flags)
    absl_flags.DEFINE_integer("slots", None, "How many experts to keep resident.", flag_values=flags)
    absl_flags.DEFINE_float("resident", None, "The share of experts to keep resident, 0 to 1.", flag_values=flags)


def budget_options(flags: FlagValues) -> dict[str, Any]:
    """The flags of `define_budget_flags` that were given, as keyword arguments."""
    return _given(flags, "gpu_memory", "expert_memory", "slots", "resident")


def define_precision_flags(flags: FlagValues) -> None:
    string = absl_flags.DEFINE_string
    string("dtype", None, "bfloat16, float16 or float32. By default, the checkpoint's.", flag_values=flags)
    absl_flags.DEFINE_enum("quantize", None, QUANTIZE, "Pack the experts as they load.", flag_values=flags)


def claim_gpu_memory() -> None:
    """Call it before JAX's backend starts. A command has the card to itself, and JAX would leave a quarter unused."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses to see both of its names.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")


def shares(flags: FlagValues, name: str) -> list[float]:
    return numbers(flags, name, float, 1, "shares from 0 to 1, such as 0.25,0.5")


def numbers(flags: FlagValues, name: str, kind: type, most: float, wanted: str) -> list:
    """The values of a list flag, each once and in rising order."""
    texts = getattr(flags, name)
    try:
        values = sorted({kind(text) for text in texts})
    except ValueError:
        values = []
    if not values or not all(0 <= value <= most for value in values):
        raise ValueError(f"--{name}={','.join(texts)} is not valid; give {wanted}")
    return values


def define_json_flag(flags: FlagValues) -> None:
    absl_flags.DEFINE_string("json", None, "Also write the results to this JSON file.", flag_values=flags)


def _given(flags: FlagValues, *names: str) -> dict[str, Any]:
    return {name: flags[name].value for name in names if flags[name].value is not None}
