"""Flags that several commands share. Each is named after the argument that it sets."""

import os
import sys
from typing import Any

import jax
import numpy as np
from absl import flags as absl_flags
from absl.flags import FlagValues

from jax_moe_offload.conversation.sampling_defaults import INTERACTIVE_TEMPERATURE
from jax_moe_offload.native import is_gpu
from jax_moe_offload.stand_ins import NAMES
from jax_moe_offload.store.quantize import QUANTIZE, QUANTIZE_DENSE


def define_load_flags(flags: FlagValues) -> None:
    """Defines the arguments of `load`."""
    string, integer = absl_flags.DEFINE_string, absl_flags.DEFINE_integer
    string("model", None, "A Hugging Face id, a folder, a GGUF file or org/repo:Q4_K_M. Required.", flag_values=flags)
    string("revision", None, "A branch, tag or commit of a model on the Hub.", flag_values=flags)
    string("vision", "auto", "The image encoder: auto, off, or the path of an mmproj GGUF.", flag_values=flags)
    string("adapter", None, "A LoRA to apply: a PEFT folder, its Hub id or a GGUF adapter.", flag_values=flags)
    for name, description in (
        (
            "max_context",
            "The most tokens of prompt and answer, such as 32k. By default, all that were trained and fit.",
        ),
        ("prefix_memory", "RAM for prefixes that leave the GPU. By default, half of what is left, up to 8GiB."),
        ("prefix_folder", "Also keep prefixes in this folder, for the next start."),
    ):
        string(name, None, description, flag_values=flags)
    string(
        "drafts", "auto", "The most tokens that a step guesses ahead, 0 to 7. They change no token.", flag_values=flags
    )
    integer("max_batch", None, "How many sequences of that length the cache may hold.", flag_values=flags)
    integer(
        "devices", None, "Spread the experts over this many of the host's devices.", lower_bound=1, flag_values=flags
    )
    define_precision_flags(flags)
    define_budget_flags(flags)
    define_pool_flags(flags)


def model(flags: FlagValues) -> str:
    if not flags.model:
        raise ValueError("--model is missing; give a Hugging Face id, a checkpoint's folder or a GGUF file")
    return flags.model


def model_with_weights(flags: FlagValues) -> str:
    name = model(flags)
    if name.lower() in map(str.lower, NAMES) and not os.path.exists(name.partition(":")[0]):
        raise ValueError(
            f"--model={name} has no weights, and is only for plan and bench; give the real model's folder or Hub id,"
            " as in owner/name or owner/name:TAG"
        )
    return name


def load_options(flags: FlagValues) -> dict[str, Any]:
    """The flags of `define_load_flags` that were given, but for the model and its revision, as keyword arguments."""
    return (
        _given(flags, "max_context", "max_batch", "dtype", "quantize", "quantize_dense", "adapter")
        | _given(flags, "kv_dtype", "prefix_memory", "prefix_folder", "drafts", "vision")
        | budget_options(flags)
        | pool_options(flags)
        | mesh_options(flags)
    )


def mesh_options(flags: FlagValues) -> dict[str, Any]:
    if flags.devices in (None, 1):
        return {}
    if flags.devices > len(devices := jax.local_devices()):
        more = "" if is_gpu(devices[0]) else f", or set JAX_NUM_CPU_DEVICES={flags.devices} to try it on the CPU"
        raise ValueError(f"--devices={flags.devices} is more than the {len(devices)} that JAX finds; give fewer{more}")
    return {"mesh": jax.sharding.Mesh(np.array(devices[: flags.devices]), ("expert",))}


def define_sampling_flags(flags: FlagValues, max_new_tokens: int | None, temperature_help: str) -> None:
    integer, number = absl_flags.DEFINE_integer, absl_flags.DEFINE_float
    length_help = "The most tokens of an answer." + " By default, it may fill the context." * (max_new_tokens is None)
    integer("max_new_tokens", max_new_tokens, length_help, lower_bound=1, flag_values=flags)
    number("temperature", None, temperature_help, flag_values=flags)
    integer("top_k", None, "Sample among this many of the likeliest tokens.", flag_values=flags)
    number("top_p", None, "Sample among the fewest tokens whose probabilities add up to this.", flag_values=flags)
    integer("seed", None, "Makes sampling repeatable.", flag_values=flags)
    number("min_p", None, "Sample among tokens at least this likely, as a share of the likeliest.", flag_values=flags)
    number("presence_penalty", None, "Subtracted from the logits of tokens that the answer has had.", flag_values=flags)
    number("frequency_penalty", None, "The same, once for each time that it has had them.", flag_values=flags)
    number("repetition_penalty", None, "Divides the logits of tokens seen before. 1 is none.", flag_values=flags)
    absl_flags.DEFINE_multi_string("stop", None, "A text that ends the answer. May be repeated.", flag_values=flags)


def define_conversation_flags(flags: FlagValues) -> None:
    """Defines the flags that `chat` and `serve` share."""
    absl_flags.DEFINE_string("chat_template", None, "A Jinja file that replaces the checkpoint's.", flag_values=flags)
    absl_flags.DEFINE_bool("reasoning", True, "--noreasoning asks the model for none.", flag_values=flags)
    define_sampling_flags(flags, None, f"0 is greedy. By default, the checkpoint's, or else {INTERACTIVE_TEMPERATURE}.")


def sampling_options(flags: FlagValues) -> dict[str, Any]:
    penalties = "presence_penalty", "frequency_penalty", "repetition_penalty"
    return _given(flags, "temperature", "top_k", "top_p", "seed", "min_p", *penalties, "stop")


def define_pool_flags(flags: FlagValues) -> None:
    """Defines the options of `ExpertPool` other than its budget, which a command may want to sweep."""
    for name, description in (
        ("misses", "Route for experts without a slot: auto (the default), cpu, upload or numpy."),
        ("policy", "Which experts get the slots: adaptive (the default), threshold, lru, static or module:Class."),
        ("host", "Where experts live off the GPU: all, offloaded or disk. By default, the first that fits the RAM."),
        ("host_memory", "RAM for cached experts with --host=disk, such as 16GiB."),
        ("activations", "float, or int8 for packed weights: the default for a GGUF, and with --quantize_dense."),
        ("profile", "A saved profile to start the placement from."),
    ):
        absl_flags.DEFINE_string(name, None, description, flag_values=flags)
    absl_flags.DEFINE_integer("threads", None, "CPU workers. By default they follow the cores.", flag_values=flags)
    absl_flags.DEFINE_float("timeout", None, "Seconds without progress before a layer call fails.", flag_values=flags)


def find_policies_here(*names: str) -> None:
    """Lets `module:Class` name a file in the working folder, which is not on an installed command's path."""
    if any(":" in name for name in names):
        sys.path.append(os.getcwd())


def pool_options(flags: FlagValues) -> dict[str, Any]:
    """The flags of `define_pool_flags` that were given, as keyword arguments."""
    find_policies_here(flags.policy or "")
    return _given(flags, "misses", "policy", "host", "host_memory", "activations", "profile", "threads", "timeout")


def define_budget_flags(flags: FlagValues) -> None:
    """Defines the ways to tell `load` how much of the GPU to use."""
    for name, description in (
        ("gpu_memory", "GPU memory for everything, such as 20GiB. By default, what is free on the card."),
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
    absl_flags.DEFINE_enum("quantize_dense", None, QUANTIZE_DENSE, "Pack the dense matrices too.", flag_values=flags)
    absl_flags.DEFINE_enum("kv_dtype", None, ["int8"], "Halve the KV cache, which then rounds more.", flag_values=flags)


def claim_gpu_memory() -> None:
    """Call it before JAX's backend starts. JAX would leave a quarter of the card unused.

    This is only a ceiling: where other programs hold some of the card, a plan counts what they leave.
    """
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses to see both of its names.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")


def shares(flags: FlagValues, name: str) -> list[float]:
    return numbers(flags, name, float, 1, "shares from 0 to 1, such as 0.25,0.5")


def numbers(flags: FlagValues, name: str, kind: type, most: float, wanted: str, least: float = 0) -> list:
    """The values of a list flag, each once and in rising order."""
    texts = getattr(flags, name)
    try:
        values = sorted({kind(text) for text in texts})
    except ValueError:
        values = []
    if not values or not all(least <= value <= most for value in values):
        raise ValueError(f"--{name}={','.join(texts)} is not valid; give {wanted}")
    return values


def define_save_profile_flag(flags: FlagValues) -> None:
    description = "At the end, write what the policy has learnt to this file, for --profile."
    absl_flags.DEFINE_string("save_profile", None, description, flag_values=flags)


def define_json_flag(flags: FlagValues) -> None:
    absl_flags.DEFINE_string("json", None, "Also write the results to this JSON file.", flag_values=flags)


def _given(flags: FlagValues, *names: str) -> dict[str, Any]:
    return {name: flags[name].value for name in names if flags[name].value is not None}
