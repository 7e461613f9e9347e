"""What the tests of stores, faults and lifetimes share: a policy to steer, and ways to watch a process."""

import contextlib
import os
import subprocess
import sys
import threading
import time
import types
from pathlib import Path

import numpy as np

import jax_moe_offload as jmo
from support import TESTS
from support.reference import Layer, assert_close, assert_same_bits

MIB = 1 << 20


class Scripted(jmo.Static):
    """Proposes once whatever a test puts in `moves`."""

    moves = ()

    def propose(self, resident, busy, limit):
        moves, self.moves = self.moves[:limit], self.moves[limit:]
        return moves


def swap(pool, *moves):
    pool.policy.moves = moves
    while pool.policy.moves:
        pool.step()
        pool.wait()


def assert_experts_intact(pool, layers):
    for index, layer in enumerate(layers):
        for expert, given in enumerate(zip(layer.gate, layer.up, layer.down, strict=True)):
            for found, matrix in zip(pool.expert_weights(index, expert), given, strict=True):
                assert_same_bits(found, matrix)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"not true after {seconds} s"
        time.sleep(0.005)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@contextlib.contextmanager
def memory_growth():
    """Yields an object whose `peak` ends as the most RAM that the process held beyond what it began with."""
    growth, start, stop = types.SimpleNamespace(peak=0), resident_bytes(), threading.Event()

    def sample():
        while True:
            last = stop.wait(0.002)
            growth.peak = max(growth.peak, resident_bytes() - start)
            if last:
                return

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield growth
    finally:
        stop.set()
        thread.join()


def every_expert(layer, tokens=1):
    """A call in which each token chooses all the experts."""
    return layer.inputs(np.random.default_rng(tokens), tokens, len(layer.gate))


def start_python(device, *arguments, **environment):
    """Starts an interpreter on the same backend, which can import the tests' modules."""
    path = os.pathsep.join([str(TESTS), str(Path(jmo.__file__).parents[1])])
    # On a busy machine, BLAS threads that wait for each other are slower than one.
    environment = {**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1", **environment}
    if device.platform == "cpu":
        environment["JAX_PLATFORMS"] = "cpu"
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def finish(process, seconds=120, status=0):
    """Returns what the process printed, once it has ended with `status`."""
    try:
        out, errors = process.communicate(timeout=seconds)
    finally:
        process.kill()
    assert process.returncode == status, errors
    return out


def wait_for(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def on_disk(path, layer, offset=0, transposed=False):
    """The same layer, as views of a file in which it starts at `offset`."""
    arrays = [array.swapaxes(1, 2) if transposed else array for array in (layer.gate, layer.up, layer.down)]
    arrays += layer.biases.values()
    with open(path, "wb") as file:
        file.seek(offset)
        file.writelines(array.tobytes() for array in arrays)
    pieces = np.split(np.memmap(path, np.uint8, "r", offset), np.cumsum([array.nbytes for array in arrays[:-1]]))
    views = [piece.view(array.dtype).reshape(array.shape) for piece, array in zip(pieces, arrays, strict=True)]
    matrices = [view.swapaxes(1, 2) if transposed else view for view in views[:3]]
    return Layer(*matrices, dict(zip(layer.biases, views[3:], strict=True)))


def run_all(pool, layer, tokens=1):
    """Checks a call that needs every expert, and returns what it added to the stats."""
    pool.start()
    before, call = pool.stats(), every_expert(layer, tokens)
    assert_close(jmo.apply_experts(pool, 0, *call), layer(*call))
    return pool.stats() - before
