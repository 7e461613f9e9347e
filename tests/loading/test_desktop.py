"""A machine that does other things too: a shared card, little free RAM, and a full disk."""

import contextlib
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import types
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.compilation_cache import compress_executable
from support.checkpoints import small_model

from jax_moe_offload import ExpertPool, load
from jax_moe_offload.bench.weights import random_checkpoint
from jax_moe_offload.cli import main
from jax_moe_offload.engine.disk_cache import use_disk_cache
from jax_moe_offload.loading.limits import device_limit
from jax_moe_offload.loading.plan import make_plan
from jax_moe_offload.loading.setup import Setup
from jax_moe_offload.models import build_decoder
from jax_moe_offload.native import lifetime, machine
from jax_moe_offload.pool import device_memory
from jax_moe_offload.pool.arena import Arena
from jax_moe_offload.stand_ins import CONFIGS

MIB, GIB = 2**20, 2**30

HOLD_THE_CARD = """
import ctypes, sys
cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
free, total, leave = ctypes.c_size_t(), ctypes.c_size_t(), int(sys.argv[1])
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == cuda.cuCtxSetCurrent(context) == 0
assert cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
if free.value > leave:
    assert cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(free.value - leave)) == 0
print(total.value, flush=True)
sys.stdin.read()
"""

FILL_THE_CARD = """
import json, jax
from jax_moe_offload import load, native
from jax_moe_offload.bench.weights import random_checkpoint

def show(stage):
    device = jax.devices()[0]
    figures = device.memory_stats() | {"outside": native.core.free_device_bytes(native.backend_for(device))}
    print(stage, "(MiB):", {name: size >> 20 for name, size in figures.items() if "bytes" in name or name == "outside"})
    return figures

show("before")
config = {"model_type": "qwen3_moe", "num_hidden_layers": 5, "head_dim": 128, "vocab_size": 32768}
config["max_position_embeddings"] = 32768
with load(random_checkpoint(config, None)) as llm:
    print(llm.plan)
    loaded = show("loaded")
    tokens = sum(len(llm.generate([7 + turn] * length, 2).token_ids) for turn, length in enumerate((30000, 4000)))
    show("generated")
    plan = {"planned": llm.plan.device_bytes, "resident": llm.pool.plan.resident}
    print(json.dumps(loaded | plan | {"tokens": tokens}))
"""


@pytest.mark.gpu
@pytest.mark.parametrize(("shared", "preallocate"), [(True, "true"), (False, "false"), (True, "false")])
def test_the_default_budget_fits_a_real_card(shared, preallocate, tmp_path_factory):
    """5.6 GiB of experts meet the 6 GiB that another process leaves, or else an allocator's limit of 5 GiB."""
    leave = 6 * GIB if shared else 2**60
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD_THE_CARD, str(leave)], **pipes) as desktop:
        total = int(desktop.stdout.readline())
        environment = {name: value for name, value in os.environ.items() if name != "XLA_CLIENT_MEM_FRACTION"} | {
            "XLA_PYTHON_CLIENT_PREALLOCATE": preallocate,
            "XLA_PYTHON_CLIENT_MEM_FRACTION": str(0.92 if shared else 5 * GIB / total),
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path_factory.getbasetemp() / "desktop-programs"),
        }
        command = [sys.executable, "-u", "-c", FILL_THE_CARD]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    print(result.stdout, result.stderr[-3000:])
    assert result.returncode == 0
    figures = json.loads(result.stdout.splitlines()[-1])
    assert figures["tokens"] == 4 and 0 < figures["resident"] < 1
    assert figures["planned"] > 3.5 * GIB and figures["outside"] > 256 * MIB


class Card:
    """A GPU under XLA's BFC allocator: best fit within regions, which double, and shrink by 10% when refused."""

    platform = "gpu"

    def __init__(self, size, others, preallocate):
        self.outside, self.limit = size - others, int(0.92 * size)
        self.next_region, self.taken, self.regions = self.limit if preallocate else 2 * MIB, 0, []

    def memory_stats(self):
        used = sum(chunk.size for region in self.regions for chunk in region if chunk.used)
        return {"bytes_limit": self.limit, "pool_bytes": self.taken, "bytes_in_use": used}

    def allocate(self, size):
        holes = [(c, region) for region in self.regions for c in region if not c.used and c.size >= size]
        chunk, region = min(holes, key=lambda hole: hole[0].size) if holes else self._extend(size)
        if chunk.size >= 2 * size or chunk.size - size >= 128 * MIB:
            region.insert(region.index(chunk) + 1, Chunk(chunk.size - size, region))
            chunk.size = size
        chunk.used, chunk.nbytes = True, size
        return chunk

    def _extend(self, size):
        enough = size <= self.next_region
        while size > self.next_region:
            self.next_region *= 2
        asked = min(self.next_region, self.limit - self.taken)
        while asked > self.outside:
            asked = int(0.9 * asked)
        assert asked >= size, "out of memory"
        self.next_region *= 1 + enough
        self.outside, self.taken = self.outside - asked, self.taken + asked
        self.regions.append(region := [])
        region.append(Chunk(asked, region))
        return region[0], region

    @contextlib.contextmanager
    def holding(self, size):
        self.outside -= max(size, 0)
        yield
        self.outside += max(size, 0)


class Chunk:
    def __init__(self, size, region):
        self.size, self.region, self.used = size, region, False

    def unsafe_buffer_pointer(self):
        return id(self.region) * 2**40 + sum(chunk.size for chunk in self.region[: self.region.index(self)])

    def delete(self):
        self.used, region, at = False, self.region, self.region.index(self)
        for left in (at, at - 1):
            if 0 <= left < len(region) - 1 and not region[left].used and not region[left + 1].used:
                region[left].size += region.pop(left + 1).size


@pytest.fixture
def make_card(monkeypatch):
    monkeypatch.setattr(device_memory, "_driver_free", lambda card: card.outside)
    monkeypatch.setattr(device_memory, "_holding", Card.holding)
    monkeypatch.setattr(device_memory, "_zeros", lambda card, sizes: [card.allocate(size) for size in sizes])

    def make(size, others, preallocate):
        monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", str(preallocate))
        return Card(size, others, preallocate)

    return make


def load_onto(card, decoder, plan):
    """As `load` and the engine do. Returns an arena whose pieces hold nothing."""
    pool = types.SimpleNamespace(add_staging=id, add_slots=lambda *_: None, withdraw=id)
    arena = Arena(types.SimpleNamespace(pool=pool, arrays=[]), card)
    arena.plan = plan.pool.arena
    with device_memory.reserving(card, plan.state_bytes, plan.device_bytes, arena.plan.piece_bytes):
        for weight in jax.tree.leaves(decoder.weights()):
            card.allocate(-(-weight.nbytes(plan.dtype) // 256) * 256)
        assert device_memory.device_memory(card).free >= plan.pool.device_bytes
        arena.add_staging(plan.pool.upload_staging, plan.pool.record_bytes)
        arena.divide(arena.plan.classes, 1)
    for _ in range(96):
        card.allocate(plan.state_bytes // 96)
    return arena


def borrow(arena, card, pages, scratch):
    """Takes that much in one array, and gives it back. Returns how many slots were left meanwhile."""
    slots = []
    for lent, page_pieces in ((scratch, arena.plan.page_pieces(pages)), (0, 1)):
        arena.scratch = lent
        arena.divide(arena.classes_beside(page_pieces, keeps_fewest=False), page_pieces)
        card.allocate(arena.xla_bytes - 64 * MIB).delete()
        slots.append(sum(own.slots for own in arena.classes))
    return slots[0]


@pytest.mark.parametrize("preallocate", [True, False])
@pytest.mark.parametrize(
    ("config", "size", "context"),
    [
        (CONFIGS["qwen3.5-35b-a3b"], 24, 4096),
        (CONFIGS["qwen3-30b-a3b"], 12, 32768),
        ({"model_type": "mixtral"}, 24, 4096),  # An expert has 336 MiB.
    ],
)
def test_the_default_budget_fits_whatever_a_desktop_holds(make_card, config, size, context, preallocate):
    decoder, dtype = build_decoder(random_checkpoint(config, None).config), jnp.dtype("bfloat16")
    for others in range(0, size * GIB // 7, size * 12 * MIB):
        card = make_card(size * GIB, others, preallocate)
        plan, _ = make_plan(decoder, dtype, context, gpu=True, limit=device_limit(card, None), pool_options={})
        arena = load_onto(card, decoder, plan)
        borrow(arena, card, plan.layout.sequence_pages, plan.layout.least_scratch)
        assert borrow(arena, card, 0, min(plan.layout.most_scratch, arena.most_scratch(False))) < plan.pool.slots
        assert arena.classes == arena.plan.classes
        assert card.outside >= 512 * MIB
        assert plan.device_bytes > 0.8 * (size * GIB - others - device_memory.HEADROOM)
        assert len(card.regions) == 1 or not preallocate


@pytest.mark.parametrize("preallocate", [True, False])
def test_loading_stays_within_the_plan(make_card, preallocate):
    """Without preallocation, the embedding and the head each take a whole GiB."""
    config = {"model_type": "qwen3_5_moe", "num_hidden_layers": 4, "num_experts": 32}
    decoder, dtype = build_decoder(random_checkpoint(config, None).config), jnp.dtype("bfloat16")
    plan, _ = make_plan(decoder, dtype, 4096, gpu=True, limit=None, pool_options={"resident": 0.5})
    load_onto(card := make_card(24 * GIB, 0, preallocate), decoder, plan)
    idle = plan.least_device_bytes - plan.layout.idle_scratch
    assert 0.9 * idle < card.memory_stats()["bytes_in_use"] <= plan.least_device_bytes


def test_a_prompt_gets_one_stretch_though_another_array_lies_among_the_pieces(make_card):
    decoder = build_decoder(random_checkpoint(CONFIGS["qwen3.5-35b-a3b"], None).config)
    card = make_card(16 * GIB, 0, True)
    plan, _ = make_plan(decoder, jnp.dtype("bfloat16"), 4096, gpu=True, limit=device_limit(card, None), pool_options={})
    arena = load_onto(card, decoder, plan)
    arena.scratch = GIB
    arena.divide(arena.classes_beside(1, keeps_fewest=False), 1)
    temporary, _kept = card.allocate(GIB // 2), card.allocate(GIB // 4)
    temporary.delete()
    borrow(arena, card, 0, 0)
    assert 0 < borrow(arena, card, 0, 2 * GIB) < plan.pool.slots


@pytest.mark.parametrize("preallocate", [True, False])
@pytest.mark.parametrize("size", [12, 16, 24])
def test_every_long_prompt_gets_its_scratch_though_ram_has_room_for_few_more_experts(make_card, size, preallocate):
    decoder = build_decoder(random_checkpoint(CONFIGS["qwen3.5-35b-a3b"], None).config)
    card, options = make_card(size * GIB, 0, preallocate), {"host": "offloaded"}
    limit = device_limit(card, None)
    plan, _ = make_plan(decoder, jnp.dtype("bfloat16"), 4096, gpu=True, limit=limit, pool_options=options)
    arena = load_onto(card, decoder, plan)
    for _ in range(3):
        assert arena.most_scratch(keeps_fewest=True) >= plan.layout.most_scratch
        borrow(arena, card, 0, plan.layout.most_scratch)


@pytest.mark.parametrize(("others", "remedy"), [(0, "MEM_FRACTION"), (4 * GIB, "close other programs")])
def test_a_budget_past_the_free_memory_names_what_holds_the_rest(make_card, others, remedy):
    with pytest.raises(ValueError, match=rf"gpu_memory=23GiB is more than.*{remedy}"):
        device_limit(make_card(24 * GIB, others, True), "23GiB")


@pytest.mark.parametrize("model", CONFIGS)
def test_planning_puts_nothing_on_the_device(model):
    """The first array makes the allocator take its region, which must wait until the headroom is held."""
    with jax.transfer_guard("disallow_explicit"):
        assert main(["plan", f"--model={model}", "--gpu_memory=22GiB"]) == 0


def test_the_headroom_is_held_by_a_pool_that_is_closed_again():
    def mapped():
        return int(re.search(r"VmSize:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    with device_memory._holding(jax.devices("cpu")[0], GIB):
        holding = mapped()
    assert holding - mapped() > 0.99 * GIB


def add_layer(pool):
    """1.5 MiB of experts."""
    pool.add_layer(*np.zeros((3, 8, 128, 128), np.float32), layout="out_in")
    return pool


@pytest.fixture
def free_ram(monkeypatch):
    """Sets the RAM that is free now. From then on it falls only as pools are filled."""

    def set_to(size):
        lifetime.close_unreachable()
        monkeypatch.setattr(lifetime, "_claims", {})
        monkeypatch.setattr(machine, "available_memory", lambda: size - sum(c.filled for c in lifetime.ram_claims()))

    return set_to


@pytest.mark.parametrize("filled", [1, 4])
def test_two_pools_cannot_both_have_most_of_the_ram(free_ram, filled):
    free_ram(10 * MIB)
    with ExpertPool(slots=0, layers=4) as first:
        for _ in range(filled):
            add_layer(first)
        with pytest.raises(ValueError, match=r"need 6MiB of RAM.*other programs and pools leave 4MiB"):
            add_layer(ExpertPool(slots=0, layers=4))
    dropped = add_layer(ExpertPool(slots=0, layers=4))
    dropped.cycle = dropped
    del dropped
    add_layer(ExpertPool(slots=0, layers=4)).close()


def test_load_chooses_a_host_that_fits_and_gives_the_same_tokens(tmp_path, free_ram):
    small_model().save_pretrained(tmp_path)
    options = {"max_context": 16, "resident": 0.7, "device": jax.devices("cpu")[0]}
    with warnings.catch_warnings(action="error"), load(tmp_path, **options) as llm:
        expected, plan = llm.generate([1, 2], 3).token_ids, llm.plan
    assert plan.host == "all"
    free_ram((plan.with_prefix_memory(0).ram_bytes - plan.pool.record_bytes) * 4 // 3)  # A quarter is left alone.
    with pytest.warns(RuntimeWarning, match='chose host="offloaded"'), load(tmp_path, **options) as llm:
        assert llm.plan.host == llm.pool.options.host == "offloaded"
        assert llm.generate([1, 2], 3).token_ids == expected
    with pytest.raises(ValueError, match=r'would fit with host="offloaded"$'):
        load(tmp_path, host="all", **options)


def test_experts_go_to_the_disk_only_where_that_saves_ram(free_ram, monkeypatch):
    checkpoint = random_checkpoint(CONFIGS["qwen3-30b-a3b"], None)
    arguments = checkpoint, None, None, 4096, None, 1, {"device": jax.devices("cpu")[0]}
    free_ram(8 * GIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=2**50))
    monkeypatch.setattr(machine, "is_in_ram", lambda _: False)
    with pytest.warns(RuntimeWarning, match='chose host="disk"'):
        assert 4 * GIB < Setup.of(*arguments).plan.ram_bytes <= 6 * GIB
    monkeypatch.setattr(machine, "is_in_ram", lambda _: True)
    with pytest.raises(ValueError, match="54GiB on a disk at TMPDIR"):
        Setup.of(*arguments)


def test_a_disk_that_is_asked_for_gets_the_ram_that_is_left_and_duplicates_nothing(tmp_path):
    def plan(ram):
        flags = "--model=qwen3.5-35b-a3b", "--gpu_memory=22GiB", "--max_context=4k", "--prefix_memory=0"
        assert main(["plan", *flags, "--host=disk", f"--ram={ram}GiB", f"--json={tmp_path}/plan.json"]) == 0
        return json.loads((tmp_path / "plan.json").read_text())["ram_bytes"]

    assert 26 * GIB < plan(32) <= 0.9 * 32 * GIB and 40 * GIB < plan(128) < 55 * GIB  # The experts take 60.


@pytest.fixture
def cache_folder(tmp_path):
    before = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield tmp_path
    jax.config.update("jax_compilation_cache_dir", before)


def test_only_damaged_programs_leave_the_cache(cache_folder):
    use_disk_cache()
    whole = compress_executable(os.urandom(1000))
    kept = {"jit_whole-cache": whole, "notes-cache": b""}
    for name, data in (kept | {"jit_cut-cache": whole[:-9], "jit_empty-cache": b""}).items():
        (cache_folder / name).write_bytes(data)
    use_disk_cache()
    assert {path.name for path in cache_folder.glob("*-cache")} == set(kept)


def test_a_full_disk_under_the_cache_is_named(cache_folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=0))
    with pytest.warns(RuntimeWarning, match=f"{re.escape(str(cache_folder))} is full"):
        use_disk_cache()


def test_a_full_temporary_folder_is_named_and_the_pool_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    weights = np.random.default_rng(0).standard_normal((3, 8, 128, 128), np.float32)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with ExpertPool(slots=0, host="disk", device=jax.devices("cpu")[0]) as pool:
        with pytest.raises(OSError, match=f"{re.escape(str(tmp_path))}.*set TMPDIR"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_001, limits[1]))
            try:
                pool.add_layer(*weights, layout="out_in")
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        pool.add_layer(*weights, layout="out_in")
        np.testing.assert_array_equal(pool.expert_weights(0, 7), weights[:, 7])
