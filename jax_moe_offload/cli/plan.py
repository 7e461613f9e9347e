"""Show where a model's memory would go under a budget, without fetching a weight."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags as absl_flags
from absl.flags import FlagValues

from jax_moe_offload import native
from jax_moe_offload.checkpoint import Checkpoint, Config
from jax_moe_offload.cli import options, output
from jax_moe_offload.loading.fitting import Fit, Planner
from jax_moe_offload.loading.limits import budget_limit, device_limit, ram_limit, target_ram_limit
from jax_moe_offload.loading.plan import NoRoomError, Plan, Spread
from jax_moe_offload.loading.setup import MAX_CONTEXT, architecture, config_dtype, parse_dtype, warn_past_training
from jax_moe_offload.models import Decoder, build_decoder
from jax_moe_offload.models.adapters import AdapterSize, read_adapters
from jax_moe_offload.pool import ExpertPool
from jax_moe_offload.sizes import format_size
from jax_moe_offload.stand_ins import MixtureFormats, find_stand_in


def define_flags(flags: FlagValues) -> None:
    options.define_load_flags(flags)
    description = "The RAM of the machine to plan for, such as 64GiB. By default, what is free on this one."
    absl_flags.DEFINE_string("ram", None, description, flag_values=flags)
    options.define_json_flag(flags)


def run(flags: FlagValues) -> None:
    options.claim_gpu_memory()
    json_path = flags.json and output.output_path("json", flags.json)
    config, decoder, dtype = _architecture(options.model(flags), flags.revision, flags.dtype)
    adapters = {} if flags.adapter is None else read_adapters(flags.adapter, decoder, config)
    pool_options = options.pool_options(flags) | options.budget_options(flags)
    gpu_memory = pool_options.pop("gpu_memory", None)
    # A budget may be for a card in another machine, so this one's is not asked.
    device = ExpertPool(**pool_options, device=None if gpu_memory is None else jax.devices("cpu")[0]).device
    gpu = gpu_memory is not None or native.is_gpu(device)
    planner = Planner(
        dataclasses.replace(decoder, quantize_dense=flags.quantize_dense),
        dtype,
        MAX_CONTEXT if flags.max_context is None else flags.max_context,
        flags.max_batch,
        flags.quantize,
        pool_options,
        gpu=gpu,
        device_limit=device_limit(device, None) if gpu_memory is None else budget_limit(gpu_memory),
        ram_limit=ram_limit if flags.ram is None else lambda _: target_ram_limit(flags.ram),
        local=flags.ram is None,
        spread=Spread(flags.devices or 1, flags.devices or 1),
        adapters=AdapterSize.of(decoder, adapters, gpu),
    )
    plan, _, notes = planner.fit() if flags.ram is not None else _without_target(planner, gpu_memory is not None)
    if flags.max_context is not None:
        warn_past_training(decoder, flags.max_context)
    _print(plan)
    for note in notes:
        print(f"\n{note}.")
    if json_path:
        output.write_json(json_path, plan.as_json())


def _without_target(planner: Planner, for_any_card: bool) -> Fit:
    """The plan may be meant for another machine, so this one's RAM is no reason to refuse it."""
    try:
        here = planner.fit()
    except NoRoomError as error:
        try:
            return planner.plan()._replace(notes=[f"On this machine, {error}"])
        except NoRoomError:
            raise error from None
    if for_any_card and here.notes:
        return planner.plan()._replace(notes=[f"On this machine, {'; '.join(here.notes)}. Give --ram for another"])
    return here


def _architecture(model: str, revision: str | None, dtype: str | None) -> tuple[Config, Decoder, np.dtype]:
    if (stand_in := find_stand_in(model)) is None:
        checkpoint = Checkpoint.open(model, revision)
        return checkpoint.config, *architecture(checkpoint, dtype)
    if revision is not None:
        raise ValueError(f"--revision={revision} needs a model on the Hub, and {model} is not one; leave it out")
    config = Config(stand_in.config, model)
    decoder, named = build_decoder(config), parse_dtype(dtype) if dtype else config_dtype(config)
    if stand_in.mixture:
        decoder = decoder.with_formats(MixtureFormats(config, stand_in.mixture))
    return config, decoder, jnp.dtype("bfloat16") if named is None else named


def _print(plan: Plan) -> None:
    pool = plan.pool
    if plan.devices > 1:
        print(f"For each of {plan.devices} devices, but for the host's RAM in all:")
    print(
        f"{pool.slots:,} of {pool.experts:,} experts resident ({pool.resident:.1%}),"
        f" {format_size(pool.record_bytes)} each in {plan.expert_format}\n"
    )
    sizes = {
        f"dense weights ({plan.dense_format})": plan.dense_bytes,
        **({"adapters": plan.adapter_bytes} if plan.adapter_bytes else {}),
        f"cache ({plan.max_batch} x {plan.max_context:,} tokens)": plan.cache_bytes,
        "scratch": plan.scratch_bytes,
        "staging": pool.staging_bytes,
        "slots": pool.slot_bytes,
        **({"GPU in all": plan.device_bytes} if plan.gpu else {"store": pool.host_bytes}),
        **({"snapshots of prefixes (RAM)": plan.snapshot_bytes} if plan.snapshot_bytes else {}),
        "host RAM in all": plan.ram_bytes,
    }
    output.print_table(("part", "size"), [(name, format_size(size)) for name, size in sizes.items()])
    if not plan.gpu:
        print("\nThis is for a machine without a GPU, like this one. Give --gpu_memory to plan for a card.")
