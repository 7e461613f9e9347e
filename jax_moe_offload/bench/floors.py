"""The least time that a row's bytes could take, at the bandwidths measured in the same run."""

from jax_moe_offload.bench.rows import Row
from jax_moe_offload.native.hardware import Bandwidths


def with_floor(part: str, row: Row, bandwidths: Bandwidths) -> Row:
    if "disk_bytes" in row:
        row = row | {"disk_floor_ms": 1e3 * row["disk_bytes"] / row["disk_bandwidth"]}
    if part == "decode":
        hits = row["hit_bytes_per_token"] / bandwidths.device
        misses = row["miss_bytes_per_token"] / (bandwidths.cpu_and_bus or bandwidths.cpu)
        experts = max(hits, misses) if bandwidths.bus else hits + misses  # A GPU works while its misses are served.
        experts = max(experts, row.get("disk_floor_ms", 0) / 1e3)
        return row | {
            "floor_ms": 1e3 * (row["dense_bytes"] / bandwidths.device + experts),
            "miss_floor_ms": 1e3 * misses,
        }
    if part in ("block", "stack"):
        return row | {"floor_us": 1e6 * row["bytes_per_layer"] / bandwidths.device}
    if part in ("prompt", "long") and bandwidths.bus:
        each = 1e3 * row["record_bytes"] / bandwidths.bus
        return row | {"bus_ms": each * row["experts_off_gpu"], "missed_bus_ms": each * row["missed_experts"]}
    return row
