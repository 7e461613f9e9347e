"""The hardware and versions that a result was measured on, and the bandwidths that limit its speed."""

import dataclasses
import functools
import importlib.metadata
import platform
import time
from pathlib import Path

import jax
import jax.numpy as jnp

from jax_moe_offload import native
from jax_moe_offload.native import card, core, machine

SAMPLE_BYTES = 1 << 30  # far more than any cache


@dataclasses.dataclass(frozen=True)
class Bandwidths:
    """In bytes per second. Without a GPU, the device's memory is the host's and there is no bus."""

    device: float
    cpu: float
    bus: float
    cpu_and_bus: float

    def __str__(self) -> str:
        names = {"GPU memory": self.device, "host memory": self.cpu, "bus": self.bus, "both": self.cpu_and_bus}
        shown = names if self.bus else {"host memory": self.cpu}
        return ", ".join(f"{name} {rate / 1e9:,.0f} GB/s" for name, rate in shown.items())


def measure_bandwidths(device: jax.Device, threads: int) -> Bandwidths:
    cpu, bus, together = core.measure_bandwidths(native.backend_for(device), threads, SAMPLE_BYTES)
    return Bandwidths(_read_rate(device) if native.is_gpu(device) else cpu, cpu, bus, together)


def describe_machine(device: jax.Device, threads: int) -> tuple[str, dict[str, object], Bandwidths]:
    """One line for a reader, the same and more for a JSON file, and the bandwidths."""
    native.register_handlers()
    hardware, bandwidths = describe_hardware(device), measure_bandwidths(device, threads)
    name = device.device_kind
    values: dict[str, object] = {"hardware": hardware, "versions": versions()}
    if native.is_gpu(device):
        profile = card.device_profile(device)
        name, values["device_profile"] = f"{name} ({profile})", dataclasses.asdict(profile)
    line = f"{name}; {hardware['cpu']}, {threads} workers; jax {jax.__version__}; {bandwidths}"
    return line, values | {"bandwidths": dataclasses.asdict(bandwidths)}, bandwidths


def describe_hardware(device: jax.Device) -> dict[str, str | int]:
    return {
        "device": device.device_kind,
        "cpu": _processor(),
        "cores": machine.usable_cores(),
        "performance_cores": machine.performance_cores(),
        "cpu_tier": machine.cpu_tier(),
        "ram_bytes": machine.usable_memory(),
    }


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("jax-moe-offload", "jax", "jaxlib", "flax", "numpy"):
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = "not installed"
    return found


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


def _read_rate(device: jax.Device, repeats: int = 50) -> float:
    """XLA's autotuning would copy the sample three times, and that could be the peak of the process."""
    untuned = functools.partial(jax.jit, compiler_options={"xla_gpu_autotune_level": 0})
    with jax.default_device(device):
        sample = untuned(lambda: jnp.arange(SAMPLE_BYTES // 4, dtype=jnp.float32))()
    total = untuned(jnp.sum)
    total(sample).block_until_ready()
    start = time.perf_counter()
    jax.block_until_ready([total(sample) for _ in range(repeats)])
    return repeats * SAMPLE_BYTES / (time.perf_counter() - start)
