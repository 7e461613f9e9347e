"""Show the versions, the backend, the GPU's profile, the CPU tier and the measured bandwidths, with a disk's."""

import contextlib
import dataclasses
import os
from pathlib import Path

import jax
import numpy as np
from absl.flags import DEFINE_string, FlagValues

from jax_moe_offload import native
from jax_moe_offload.cli.options import define_json_flag
from jax_moe_offload.cli.output import output_path, printable, write_json
from jax_moe_offload.native import card, machine
from jax_moe_offload.native.hardware import describe_hardware, measure_bandwidths, versions
from jax_moe_offload.sizes import format_size
from jax_moe_offload.store.spill import Spill, spill_folder, spill_room

DISK_SAMPLE_BYTES = 256 << 20


def define_flags(flags: FlagValues) -> None:
    define_json_flag(flags)
    text = "A large file, such as a model's, whose disk is measured. By default, a temporary one is written."
    DEFINE_string("disk", None, text, flag_values=flags)


def run(flags: FlagValues) -> None:
    json_path = flags.json and output_path("json", flags.json)
    if flags.disk is not None and not (Path(flags.disk).expanduser().is_file()):
        raise ValueError(f"--disk={flags.disk} is not a file; name a large one on the disk that is to be measured")
    device = jax.local_devices()[0]
    gpu = native.is_gpu(device)
    hardware, threads = describe_hardware(device), machine.default_threads(gpu)
    driver, built = card.driver_cuda(), native.core.cuda_version()
    lines = {
        **versions(),
        "backend": f"CUDA on {device.device_kind}" if gpu else "CPU",
        "driver": f"up to CUDA {driver[0]}.{driver[1]}, for the extra named {card.extra()}" if driver else "none",
        "CUDA code": f"built with CUDA {built // 1000}" if native.has_cuda() else "not built",
        "processor": hardware["cpu"],
        "CPU tier": hardware["cpu_tier"],
        "workers": f"{threads} on {hardware['performance_cores']} performance cores, of {hardware['cores']} CPUs",
        "RAM": f"{format_size(machine.usable_memory())}, of which {format_size(machine.available_memory())} is free",
    }
    for name, value in lines.items():
        print(f"{name:<17}{value}")
    if driver and not gpu:
        print(
            f"{'note':<17}this machine has an NVIDIA driver that JAX is not using; install with {card.build_command()}"
        )
    native.register_handlers()
    bandwidths = measure_bandwidths(device, threads)  # Refuses a GPU that this build cannot drive, with the fix.
    print(f"{'bandwidths':<17}{bandwidths}")
    disk, where = _measure_disk(flags.disk)
    print(f"{'disk':<17}{f'{disk / 1e9:.1f} GB/s' if disk else 'not measured'}, {printable(where)}")
    profile = card.device_profile(device) if gpu else None
    if profile:
        print(f"{'GPU profile':<17}{profile}")
    if json_path:
        results = {"hardware": hardware, "versions": versions(), "cuda_built": native.has_cuda()}
        results |= {"driver_cuda": driver, "device_profile": profile and dataclasses.asdict(profile)}
        write_json(json_path, results | {"bandwidths": dataclasses.asdict(bandwidths), "disk_bandwidth": disk or None})


def _measure_disk(path: str | None) -> tuple[float, str]:
    """The disk's bytes a second, or zero if it cannot be measured, and a phrase that says what was read."""
    if path is not None:
        return native.core.measure_disk(native.core.File(os.path.expanduser(path))), f"from {path}"
    if spill_room() < 4 * DISK_SAMPLE_BYTES:
        return 0.0, f"since {spill_folder()} is in RAM or nearly full; give --disk"
    with contextlib.closing(Spill()) as sample:
        noise = np.frombuffer(np.random.default_rng(0).bytes(8 << 20), np.uint8)  # Some disks would compress zeros.
        for _ in range(DISK_SAMPLE_BYTES // len(noise)):
            sample.append_record(len(noise), lambda buffer: np.copyto(buffer, noise))
    return native.core.measure_disk(sample.file), f"from a temporary file in {spill_folder()}"
