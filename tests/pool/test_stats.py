"""`pool.stats()` as numbers, as a table and as a plot."""

import json

import numpy as np
import pytest
from support.reference import pool_of, random_layer

import jax_moe_offload as jmo


@pytest.fixture
def readings(device):
    """Stats before the start, and after each of two calls. Experts 0 and 1 of both layers are resident."""
    layer = random_layer(np.random.default_rng(0), experts=4)
    with pool_of([layer, layer], slots=4, misses="cpu", policy="static") as pool:
        readings = [pool.stats()]
        for index, ids in enumerate([[[0, 1], [0, 3]], [[2, 3], [2, 1]]]):
            call = np.ones((2, 128), np.float32), np.int32(ids), np.ones((2, 2), np.float32)
            jmo.apply_experts(pool, index, *call).block_until_ready()
            pool.wait()
            readings.append(pool.stats())
    return readings


def test_intervals_subtract_and_add(readings):
    start, first, both = readings
    second = both - first
    assert [(stats.hits, stats.misses, stats.cpu_experts) for stats in (first, second)] == [(3, 1, 1), (1, 3, 2)]
    assert second.usage.tolist() == [[0, 0, 0, 0], [0, 1, 2, 1]]
    total = sum([first - start, second], jmo.Stats())
    assert total.usage.tolist() == both.usage.tolist() == [[2, 1, 0, 1], [0, 1, 2, 1]]
    assert total.placement.tolist() == [[True, True, False, False]] * 2
    assert (total.hit_rate, start.hit_rate) == (0.5, 0)
    assert json.loads(json.dumps(both.counters()))["misses"] == 4


def test_the_table_has_units():
    stats = jmo.Stats(hits=3000, misses=1000, bytes_swapped=3 << 29, cpu_wait_seconds=0.25)
    rows = dict(line.rsplit("  ", 1) for line in str(stats).splitlines())
    rows = {name.strip(): value.strip() for name, value in rows.items()}
    assert len(rows) == len(stats.counters()) + 1
    wanted = {"hit rate": "75.0%", "hits": "3,000", "bytes swapped": "1.5GiB", "cpu wait": "0.250 s"}
    assert wanted.items() <= rows.items()


def test_the_plot_shows_hits_in_blue_and_misses_in_red(readings, tmp_path):
    image = pytest.importorskip("matplotlib.image")
    readings[-1].plot(tmp_path / "usage.png")
    pixels = image.imread(tmp_path / "usage.png")
    height, width, _ = pixels.shape
    hot, unused, missed = (pixels[int(y * height), int(x * width)] for x, y in [(0.1, 0.3), (0.5, 0.3), (0.5, 0.7)])
    assert hot[2] > hot[0] and unused[0] > unused[2] and missed[0] > missed[2]
    assert missed[:3].sum() < 1 < unused[:3].sum()
    with pytest.raises(ValueError, match="had not started"):
        readings[0].plot(tmp_path / "usage.png")
    with pytest.raises(ValueError, match=r"usage.bmp.*\.png"):
        readings[1].plot(tmp_path / "usage.bmp")
