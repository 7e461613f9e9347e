"""Two processes of one `jax.distributed` job, for test_hosts.py. Run it in network and UTS namespaces of its own."""

import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time

TIMEOUT = 3.0


def launch(folder):
    """Gloo listens at the host's name, and the coordinator on every interface, so loopback must be the only one."""
    assert [name for _, name in socket.if_nameindex() if name != "lo" and is_up(name)] == []
    with socket.socket() as control:
        fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
    socket.sethostname("localhost")
    processes = [subprocess.Popen([sys.executable, "-m", __spec__.name, folder, str(index)]) for index in range(2)]
    try:
        return processes[0].wait(200)
    finally:
        for process in processes:
            process.kill()


def is_up(name):
    with socket.socket() as control:
        return fcntl.ioctl(control, 0x8913, struct.pack("16s24x", name.encode()))[16] & 1  # SIOCGIFFLAGS


def work(folder, process):
    import jax

    jax.distributed.initialize("localhost:12355", 2, process)

    import numpy as np
    from flax import nnx
    from jax.experimental.multihost_utils import sync_global_devices

    import jax_moe_offload as jmo
    from support.reference import pool_of, random_layer

    def report(name, value):
        with open(f"{folder}/report-{process}", "a") as file:  # On a shared stdout, lines could run together.
            print(json.dumps([process, name, value]), file=file)

    def failure_of(action):
        started = time.monotonic()
        try:
            action()
        except (jmo.PoolError, ValueError) as error:
            return str(error), time.monotonic() - started

    random = np.random.default_rng(0)
    layer, mesh = random_layer(random, 7, 72, 40), jax.make_mesh((jax.device_count(),), ("expert",))
    x, router = random.standard_normal((5, 72), np.float32), random.standard_normal((7, 72), np.float32)
    ids = random.integers(256, size=(2, 9))

    def moe_results(**options):
        with pool_of([layer], resident=0.5, **options) as pool:
            moe = jmo.MoE(pool, 0, top_k=3, router=router)
            dx, y = jax.jit(jax.grad(lambda x: (((y := moe(x)) ** 2).sum(), y), has_aux=True))(x)
            pool.step_until(y)
            held = [expert for expert in range(7) if failure_of(lambda e=expert: pool.expert_weights(0, e)) is None]
            return np.asarray(y), np.asarray(dx), held, pool.plan.experts

    (y, dx, _, _), (shared_y, shared_dx, *held) = moe_results(), moe_results(mesh=mesh)
    report("moe", [y.tobytes() == shared_y.tobytes(), float(abs(dx - shared_dx).max() / abs(dx).max()), *held])

    def module_gradient(llm):
        graph, parameters, others = nnx.split(llm.module(), nnx.Param, ...)
        gradients = jax.jit(jax.grad(lambda *state: nnx.merge(graph, *state)(ids).logits.var()))(parameters, others)
        return np.asarray(gradients["embedding"].get_value())

    with jmo.load(folder, resident=0.5) as alone, jmo.load(folder, resident=0.5, mesh=mesh) as shared:
        expected, found = module_gradient(alone), module_gradient(shared)
        report("module", [float(abs(found - expected).max() / abs(expected).max()), shared.pool.plan.experts])
        report("generate", failure_of(lambda: shared.generate([1, 2], 2)))

    def after(mishap):
        pool = pool_of([layer], mesh=mesh, timeout=TIMEOUT)
        call = jax.jit(jmo.MoE(pool, 0, top_k=3, router=router).__call__)
        pool.step_until(call(x))
        sync_global_devices("ready")
        if process == 1:
            mishap(pool)
        return failure_of(lambda: pool.step_until(call(x)))

    report("fault", after(lambda pool: pool.binding().members[-1].owner.pool.fail("a fault")))
    report("death", after(lambda pool: os.kill(os.getpid(), signal.SIGKILL)))
    os._exit(0)  # JAX would wait for the dead one.


if __name__ == "__main__":
    sys.exit(launch(sys.argv[1]) if len(sys.argv) == 2 else work(sys.argv[1], int(sys.argv[2])))
