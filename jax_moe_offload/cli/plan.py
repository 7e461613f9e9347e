"""Show where a model's memory would go under a budget, from its config.json alone."""

import jax
import jax.numpy as jnp
from absl.flags import FlagValues

from jax_moe_offload import native
from jax_moe_offload.bench.settings import bare_config
from jax_moe_offload.checkpoint import Config
from jax_moe_offload.checkpoint.folder import Folder
from jax_moe_offload.cli import options, output
from jax_moe_offload.generation.limits import budget_limit, device_limit
from jax_moe_offload.generation.loading import config_dtype, parse_dtype
from jax_moe_offload.generation.plan import Plan, make_plan
from jax_moe_offload.models import build_decoder
from jax_moe_offload.native.machine import usable_memory
from jax_moe_offload.pool import ExpertPool
from jax_moe_offload.sizes import format_size


def define_flags(flags: FlagValues) -> None:
    options.define_load_flags(flags)
    options.define_json_flag(flags)


def run(flags: FlagValues) -> None:
    options.claim_gpu_memory()
    json_path = flags.json and output.output_path("json", flags.json)
    config = _config(options.model(flags))
    decoder, pool_options = build_decoder(config), options.pool_options(flags) | options.budget_options(flags)
    gpu_memory = pool_options.pop("gpu_memory", None)
    # A budget may be for a card in another machine, so this one's is not asked.
    device = ExpertPool(**pool_options, device=None if gpu_memory is None else jax.devices("cpu")[0]).device
    dtype = parse_dtype(flags.dtype) if flags.dtype else config_dtype(config)
    plan, _ = make_plan(
        decoder,
        jnp.dtype("bfloat16") if dtype is None else dtype,
        flags.max_context,
        max_batch=flags.max_batch,
        quantize=flags.quantize,
        gpu=gpu_memory is not None or native.is_gpu(device),
        limit=device_limit(device, None) if gpu_memory is None else budget_limit(gpu_memory),
        pool_options=pool_options,
    )
    _print(plan)
    if json_path:
        output.write_json(json_path, plan.as_json())


def _config(model: str) -> Config:
    if (values := bare_config(model)) is not None:
        return Config(values, model)
    return Config.read(Folder.find(model))


def _print(plan: Plan) -> None:
    pool = plan.pool
    print(
        f"{pool.slots:,} of {pool.experts:,} experts resident ({pool.resident:.1%}),"
        f" {format_size(pool.record_bytes)} each in {plan.expert_format}\n"
    )
    sizes = {
        f"dense weights ({plan.dtype})": plan.dense_bytes,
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
    if plan.ram_bytes > (ram := usable_memory()):
        print(f"\nThis machine has {format_size(ram)} of RAM. --host=offloaded or disk, and --quantize, need less.")
