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
from jax_moe_offload.engine.layout import parse_drafts
from jax_moe_offload.loading.draft_layer import declared_draft_layer, find_draft_layer, fit_with_drafts
from jax_moe_offload.loading.fitting import Fit, Planner
from jax_moe_offload.loading.limits import budget_limit, device_limit, ram_limit, target_ram_limit
from jax_moe_offload.loading.plan import NoRoomError, Plan, Spread
from jax_moe_offload.loading.setup import architecture, config_dtype, parse_dtype, warn_past_training
from jax_moe_offload.loading.vision import fit_with_vision, with_vision
from jax_moe_offload.models import Decoder, build_decoder
from jax_moe_offload.models.adapters import AdapterSize, read_adapters
from jax_moe_offload.pool import ExpertPool
from jax_moe_offload.sizes import format_size, parse_size, parse_tokens
from jax_moe_offload.stand_ins import MixtureFormats, find_stand_in

_WORTHWHILE_SHARE = 0.05  # of the experts


def define_flags(flags: FlagValues) -> None:
    options.define_load_flags(flags)
    description = "The RAM of the machine to plan for, such as 64GiB. By default, what is free on this one."
    absl_flags.DEFINE_string("ram", None, description, flag_values=flags)
    options.define_json_flag(flags)


def run(flags: FlagValues) -> None:
    options.claim_gpu_memory()
    json_path = flags.json and output.output_path("json", flags.json)
    drafts = parse_drafts(flags.drafts)
    config, decoder, dtype = _architecture(options.model(flags), flags.revision, flags.dtype, flags.vision, drafts != 0)
    adapters = {} if flags.adapter is None else read_adapters(flags.adapter, decoder, config)
    pool_options = options.pool_options(flags) | options.budget_options(flags)
    gpu_memory = pool_options.pop("gpu_memory", None)
    # A budget may be for a card in another machine, so this one's is not asked.
    device = ExpertPool(**pool_options, device=None if gpu_memory is None else jax.devices("cpu")[0]).device
    gpu = gpu_memory is not None or native.is_gpu(device)
    planner = Planner(
        dataclasses.replace(decoder, quantize_dense=flags.quantize_dense),
        dtype,
        None if flags.max_context is None else parse_tokens("max_context", flags.max_context),
        flags.max_batch,
        flags.quantize,
        pool_options,
        gpu=gpu,
        device_limit=device_limit(device, None) if gpu_memory is None else budget_limit(gpu_memory),
        ram_limit=ram_limit if flags.ram is None else lambda _: target_ram_limit(flags.ram),
        local=flags.ram is None,
        spread=Spread(flags.devices or 1, flags.devices or 1),
        adapters=AdapterSize.of(decoder, adapters, gpu),
        kv_dtype=flags.kv_dtype,
        prefix_memory=None if flags.prefix_memory is None else parse_size("prefix_memory", flags.prefix_memory),
        drafts=drafts,
    )

    def fit(planner: Planner) -> Fit:
        return planner.fit() if flags.ram is not None else _without_target(planner, gpu_memory is not None)

    planner, (plan, _, notes) = fit_with_vision(planner, flags.vision != "auto", lambda own: fit_with_drafts(own, fit))
    if planner.decoder.draft is not None:
        notes.append("This counts the draft layer, which --drafts=0 leaves out")
    warn_past_training(decoder, plan.max_context)
    _print(plan)
    if plan.gpu and flags.kv_dtype is None:
        notes += _int8_advice(plan, fit(dataclasses.replace(planner, kv_dtype="int8")).plan)
    for note in notes:
        print(f"\n{note}.")
    if json_path:
        output.write_json(json_path, plan.as_json())


def _without_target(planner: Planner, for_any_card: bool) -> Fit:
    """Plans without `--ram`. The plan may be for another machine, so too little RAM here is a note and no error."""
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


def _int8_advice(plan: Plan, halved: Plan) -> list[str]:
    if halved.max_context > plan.max_context:
        gain = f"allow a context of {halved.max_context:,} tokens"
    elif halved.resident_at_full_context > plan.resident_at_full_context + _WORTHWHILE_SHARE:
        gain = f"keep {halved.resident_at_full_context:.1%} resident at full context"
    else:
        return []
    return [f"--kv_dtype=int8 would {gain}, and round a little more"]


def _architecture(
    model: str, revision: str | None, dtype: str | None, vision: str, drafts: bool
) -> tuple[Config, Decoder, np.dtype]:
    if (stand_in := find_stand_in(model)) is None:
        checkpoint = Checkpoint.open(model, revision)
        decoder, resolved = architecture(checkpoint, dtype)
        decoder = with_vision(decoder, checkpoint, vision)[0]
        return checkpoint.config, find_draft_layer(decoder, checkpoint)[0] if drafts else decoder, resolved
    if revision is not None:
        raise ValueError(f"--revision={revision} needs a model on the Hub, and {model} is not one; leave it out")
    config = Config(stand_in.config, model)
    decoder, named = build_decoder(config), parse_dtype(dtype) if dtype else config_dtype(config)
    if stand_in.mixture:
        decoder = decoder.with_formats(MixtureFormats(config, stand_in.mixture))
    if drafts:
        decoder = declared_draft_layer(decoder, config)
    return config, decoder, jnp.dtype("bfloat16") if named is None else named


def _print(plan: Plan) -> None:
    pool = plan.pool
    if plan.devices > 1:
        print(f"For each of {plan.devices} devices, but for the host's RAM in all:")
    print(
        f"{pool.slots:,} of {pool.experts:,} experts resident ({pool.resident:.1%}) when idle, and"
        f" {plan.resident_at_full_context:.1%} at the full context of {plan.max_context:,} tokens"
    )
    padding = pool.padding_bytes / max(pool.slot_bytes, 1)
    print(f"Each takes up to {format_size(pool.record_bytes)} in {plan.expert_format}; {padding:.1%} is padding\n")
    arena, layout = pool.arena, plan.layout

    def with_pages(pages: int) -> dict[str, int]:
        slots, spares = arena.slot_and_spare_bytes(arena.classes_beside(pages, layout.idle_scratch))
        return {
            f"dense weights ({plan.dense_format})": plan.dense_bytes,
            **({"adapters": plan.adapter_bytes} if plan.adapter_bytes else {}),
            f"cache ({layout.kv_dtype or plan.dtype})": plan.state_bytes + arena.page_pieces(pages) * arena.piece_bytes,
            "scratch": layout.idle_scratch,
            "staging": pool.upload_bytes + spares,
            "slots": slots,
        }

    idle, full = with_pages(0), with_pages(layout.sequence_pages)
    rows = [(name, format_size(idle[name]), format_size(full[name])) for name in idle]
    totals = {
        "scratch of a long prompt, at most": plan.scratch_bytes,
        **({"GPU in all, at most": plan.device_bytes} if plan.gpu else {"store": pool.host_bytes}),
        "pages of prefixes (RAM)": plan.prefix_bytes,
        **({"snapshots of prefixes (RAM)": plan.snapshot_bytes} if plan.snapshot_bytes else {}),
        **({"image encoder (RAM)": plan.encoder_bytes} if plan.encoder_bytes else {}),
        "host RAM in all": plan.ram_bytes,
    }
    rows += [(name, "", format_size(size)) for name, size in totals.items()]
    output.print_table(("part", "idle", "full context"), rows)
    if not plan.gpu:
        print("\nThis is for a machine without a GPU, like this one. Give --gpu_memory to plan for a card.")
