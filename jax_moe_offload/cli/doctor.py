"""Show the versions, the backend, the CPU tier and the measured bandwidths."""

import dataclasses
from pathlib import Path

import jax
from absl.flags import FlagValues

from jax_moe_offload import native
from jax_moe_offload.cli.options import define_json_flag
from jax_moe_offload.cli.output import output_path, write_json
from jax_moe_offload.native import machine
from jax_moe_offload.native.hardware import describe_hardware, measure_bandwidths, versions
from jax_moe_offload.sizes import format_size


def define_flags(flags: FlagValues) -> None:
    define_json_flag(flags)


def run(flags: FlagValues) -> None:
    json_path = flags.json and output_path("json", flags.json)
    device = jax.local_devices()[0]
    gpu = native.is_gpu(device)
    hardware, threads = describe_hardware(device), machine.default_threads(gpu)
    lines = {
        **versions(),
        "backend": f"CUDA on {device.device_kind}" if gpu else "CPU",
        "CUDA code": "built" if native.has_cuda() else "not built",
        "processor": hardware["cpu"],
        "CPU tier": hardware["cpu_tier"],
        "workers": f"{threads} on {hardware['cores']} cores",
        "RAM": f"{format_size(machine.usable_memory())}, of which {format_size(machine.available_memory())} is free",
    }
    for name, value in lines.items():
        print(f"{name:<17}{value}")
    if not gpu and Path("/dev/nvidiactl").exists():
        print(f"{'note':<17}this machine has an NVIDIA driver that JAX is not using; install the extra named cuda")
    native.register_handlers()
    bandwidths = measure_bandwidths(device, threads)  # Refuses a GPU that this build cannot drive, with the fix.
    print(f"{'bandwidths':<17}{bandwidths}")
    if json_path:
        results = {"hardware": hardware, "versions": versions(), "cuda_built": native.has_cuda()}
        write_json(json_path, results | {"bandwidths": dataclasses.asdict(bandwidths)})
