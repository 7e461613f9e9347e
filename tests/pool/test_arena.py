"""Experts, pages of the KV cache and scratch trade one arena's pieces."""

import collections
import ctypes
import dataclasses
import itertools
import types

import jax
import numpy as np
import pytest
from support.probes import assert_experts_intact
from support.reference import HOSTS, Churn, assert_same_bits, random_layer
from support.scheduling import PAGE, PAGES, Machine

import jax_moe_offload as jmo
from jax_moe_offload.engine.page_memory import PageMemory
from jax_moe_offload.pool import ExpertShape, device_memory, plan_pool
from jax_moe_offload.pool.arena import Arena
from jax_moe_offload.pool.pieces import ArenaPlan, SizeClass, Tenant

WIDTHS, EXPERTS, KIB = (64, 192, 64), 12, 1024
SHAPE = ExpertShape(EXPERTS, 64, WIDTHS, "float32")  # Records have 48 or 144 KiB.
LAYERS = [random_layer(np.random.default_rng(width), EXPERTS, 64, width) for width in WIDTHS]
PAGE_BYTES = 64 * KIB
TENANT = Tenant(PAGE_BYTES, PAGES, idle_scratch=64 * KIB, most_scratch=900 * KIB, limit=2400 * KIB)


def shared_pool(tenant=TENANT, **options):
    pool = jmo.ExpertPool(**{"threads": 2, "layers": len(LAYERS), **options})
    pool.tenant = tenant
    pool.expect(SHAPE)
    for layer in LAYERS:
        layer.add_to(pool)
    pool.start()
    return pool


class ArenaDevice(PageMemory):
    """With no model. Only a page's first bytes count, but all are written, as a kernel would."""

    def __init__(self, pool):
        layout = types.SimpleNamespace(
            pages=PAGES, directory_pages=PAGES, page_bytes=PAGE_BYTES, idle_scratch=TENANT.idle_scratch
        )
        model = types.SimpleNamespace(pool=pool)
        super().__init__(types.SimpleNamespace(layout=layout, model=model, drain=lambda: None, set_addresses=id))
        (self.arena,) = pool.arenas

    @property
    def pages(self):
        return self.arena.pages

    def place(self, numbers):
        new = set(numbers) - set(self.pages)
        super().place(numbers)
        for number in new:
            ctypes.memset(self.pages[number], 255, PAGE_BYTES)

    def entries(self, number):
        return np.ctypeslib.as_array((ctypes.c_int64 * PAGE).from_address(self.pages[number]))


class ArenaMachine(Machine):
    """The scheduler's machine on a real pool, whose calls and swaps run meanwhile."""

    def __init__(self, seed, pool):
        super().__init__(seed, None, 12, ArenaDevice(pool))
        self.pool, self.arena, self.calls, self.answers = pool, self.device.arena, collections.deque(), {}
        self.actions |= {self.call: 8}

    def lend(self):
        scratch = self.random.randint(0, min(TENANT.most_scratch, self.pool.most_scratch()))
        self.device.lend(scratch := max(scratch, self.device.scratch))
        self.scheduler.set_room(self.device.pages_beside(scratch))

    def take_back(self):
        self.device.lend(0)
        super().take_back()

    def call(self):
        """It is left running."""
        key = layer, tokens = self.random.randrange(len(LAYERS)), self.random.choice([1, 20])
        inputs = LAYERS[layer].inputs(np.random.default_rng(key), tokens, 4)
        self.calls.append((key, jmo.apply_experts(self.pool, layer, *inputs)))
        self.pool.step()
        if len(self.calls) > 2:
            key, y = self.calls.popleft()
            assert np.asarray(y).tobytes() == self.answers.setdefault(key, np.asarray(y).tobytes()), "two owners"

    def check(self):
        arena, size = self.arena, self.arena.plan.piece_bytes
        self.seen["slots", sum(own.slots for own in arena.classes)] += 1
        places = self.pool.binding().owner.pool.places().tolist()
        slots = {place: arena.plan.layer_classes[at // EXPERTS] for at, place in enumerate(places) if place % 2 == 0}
        owned = [(start, arena.classes[own].slot_bytes, own) for start, own in slots.items()]
        owned = sorted([*owned, *((start, PAGE_BYTES, None) for start in arena.pages.values())], key=lambda own: own[0])
        assert all(one[0] + one[1] <= other[0] for one, other in itertools.pairwise(owned)), "two owners"
        for start, length, use in owned:
            pieces = [own for own in arena.pieces if own.address <= start <= own.address + size - length]
            assert [piece.size_class for piece in pieces] == [use], "two owners"
        super().check()

        in_use = arena.page_pieces + sum(own.pieces(size) for own in arena.classes)
        assert len(self.pool.binding().owner.arrays) - 1 == len(arena.pieces) == in_use, "leak"
        assert arena.page_pieces == arena.plan.page_pieces(len(arena.pages)), "leak"
        spare = TENANT.limit - len(arena.pieces) * size - arena.staging_bytes - arena.xla_bytes
        assert 0 <= spare < size, "leak"

    def run(self, steps):
        seen = super().run(steps)
        self.device.close()
        self.pool.wait()
        assert self.pool.placement().sum() == self.pool.plan.slots, "leak"
        assert_experts_intact(self.pool, LAYERS)
        return seen


def run_machine(seed, **options):
    cpu = jax.devices("cpu")[0]
    with jax.default_device(cpu), shared_pool(device=cpu, **options) as pool:
        return ArenaMachine(seed, pool).run(300), pool.stats()


@pytest.mark.parametrize(("misses", "policy"), [("upload", "lru"), ("cpu", Churn())])
@pytest.mark.parametrize("host", HOSTS)
def test_no_piece_has_two_owners_and_none_leaks(host, misses, policy):
    seen, stats = run_machine(f"{host} {misses}", host=host, misses=misses, policy=policy)
    assert len([case for case in seen if case[0] == "slots"]) > 4 and seen["grew", True] and stats.swaps, seen


def keeping_its_experts(self, pieces):
    for piece in pieces:
        piece.size_class = None


BUGS = {  # a method of the arena, what replaces it, and what the machine says
    "a piece changes hands with its experts in it": ("_withdraw", keeping_its_experts, "two owners"),
    "pages stay in a piece that goes to experts": ("_gather_pages", lambda *_: None, "two owners"),
    "a lent piece is not freed": ("free", lambda *_: None, "leak"),
    "experts do not get a piece back": (
        "classes_beside",
        lambda self, *given, real=Arena.classes_beside, **named: min(real(self, *given, **named), self.classes),
        "leak",
    ),
}


@pytest.mark.parametrize(("name", "wrong", "complaint"), BUGS.values(), ids=BUGS)
def test_a_planted_bug_is_caught(name, wrong, complaint, monkeypatch):
    monkeypatch.setattr(Arena, name, wrong)
    if name != "free":  # Or the bug would read freed memory, and end the process.
        monkeypatch.setattr(jmo.native.core.Allocation, "free", lambda self: leaked.append(self))
    leaked = []
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(8):
            run_machine(seed, policy="static")


@pytest.fixture
def one_stretch(monkeypatch):
    """Pieces this small land in the holes that other tests left in XLA's memory. test_desktop.py has an allocator."""
    monkeypatch.setattr(device_memory, "device_memory", lambda device: None)


def test_a_loan_takes_the_coldest_experts_and_gives_the_same_ones_back(device, one_stretch):
    x, _, weights = LAYERS[0].inputs(np.random.default_rng(0), 4, 2)
    with shared_pool(policy="static") as pool:
        hot = np.flatnonzero(pool.placement()[0])[-2:].astype(np.int32)
        before, y = pool.placement(), jmo.apply_experts(pool, 0, x, np.tile(hot, (4, 1)), weights)
        y.block_until_ready()
        with pool.lending("900KiB"):
            assert pool.placement().sum() < 0.7 * before.sum() and pool.placement()[0, hot].all()
            assert_same_bits(jmo.apply_experts(pool, 0, x, np.tile(hot, (4, 1)), weights), y)
        pool.wait()
        np.testing.assert_array_equal(pool.placement(), before)
        with pytest.raises(ValueError, match=r"cannot lend 3MiB.*raise gpu_memory"), pool.lending("3MiB"):
            pass
        assert_experts_intact(pool, LAYERS)


def test_a_pool_that_holds_every_expert_can_lend_too(device, one_stretch):
    call = LAYERS[1].inputs(np.random.default_rng(0), 20, 12)
    with shared_pool(dataclasses.replace(TENANT, limit=6000 * KIB), misses="upload") as pool:
        assert (pool.plan.resident, pool.plan.staging_bytes) == (1, 0)
        y = np.asarray(jmo.apply_experts(pool, 1, *call))
        with pool.lending(5000 * KIB):
            assert_same_bits(jmo.apply_experts(pool, 1, *call), y)
        assert pool.stats().uploads


def test_more_sizes_of_record_than_of_slot_share_the_nearest():
    shape = ExpertShape(4, 64, [64 * count for count in (1, 2, 3, 10, 20, 30, 40, 50, 60, 61)], "float32")
    assert [size // (48 * KIB) for size in shape.slot_sizes] == [2, 3, 10, 20, 30, 40, 50, 61]
    plan = plan_pool(shape, 10, gpu=True)
    assert plan.slots == 40 and plan.slot_bytes - plan.padding_bytes == 4 * 277 * 48 * KIB


def test_experts_that_must_make_room_for_scratch_also_leave_its_slack():
    classes, tenant = (SizeClass(KIB, 4096, 1.0, 2048),), Tenant(most_scratch=256 * KIB, slack=64 * KIB)

    def fewest_places(size):
        (own,) = ArenaPlan(classes, (0,), 32 * KIB, size * KIB, tenant).fewest
        return own.slots + own.spares

    assert fewest_places(2048) == 2048 - 256 - 64 and fewest_places(2048 + 256) == 2048
