"""Results as they come: each is printed and saved at once, so a run that is cut short keeps what it has."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from jax_moe_offload.bench.rows import Row
from jax_moe_offload.sizes import format_size


class Report:
    """`results` maps a part's name to its rows, beside whatever was noted about the run."""

    def __init__(self, save: Callable[[dict[str, Any]], None]) -> None:
        self.results: dict[str, Any] = {}
        self._save = save

    def note(self, line: str, **values: Any) -> None:
        print(line, flush=True)
        self.results |= values
        self._save(self.results)

    def add(self, part: str, row: Row) -> None:
        if part == "decode":
            whole = (other["ms_per_token"] for other in self.results.get(part, []) if other["resident"] == 1)
            row = row | {"all_resident_ms": next(whole, None)}
        if part == "depth":
            row = row | {"added_ms": row["ms_per_token"] - self.results.get(part, [row])[0]["ms_per_token"]}
        if part in ("decode", "prompt", "long"):
            row = row | _against_llama_cpp(part, row, self.results.get("peers", []))
        rows = [*self.results.get(part, []), row]
        share = f"{row['resident']:7.2%} resident  " if "resident" in row else ""
        ratio = f"; {row['llama_cpp_speedup']:.2f} x llama.cpp's speed" if "llama_cpp_speedup" in row else ""
        self.note(f"{part:<7} {share}{_LINES[part](row)}{_disk(row)}{ratio}", **{part: rows})

    @contextlib.contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """A part that fails is reported, and the run goes on."""
        try:
            yield
        except Exception as error:
            failure = f"{what} failed: {type(error).__name__}: {' '.join(str(error).split())}"
            self.note(failure, failures=[*self.results.get("failures", []), failure])


def _against_llama_cpp(part: str, row: Row, peers: list[Row]) -> Row:
    """Of the peers, only llama.cpp is given the same lengths as these rows."""
    for peer in peers:
        # llama-bench has no shares, and in the same `gpu_memory` each engine has a share of its own.
        same_share = peer["resident"] == row["resident"] or "routing_agreement" not in peer or "gpu_memory" in peer
        if peer["peer"] != "llama.cpp" or not same_share:
            continue
        if part == "decode":
            return {"llama_cpp_speedup": peer["ms_per_token"] / row["ms_per_token"]}
        if peer.get(f"{part}_tokens") == row["tokens"]:
            return {"llama_cpp_speedup": peer[f"{part}_ms"] / row["ms"]}
    return {}


def _decode(row: Row) -> str:
    line = (
        f"{row['ms_per_token']:.2f} ms/token ({1e3 / row['ms_per_token']:.1f} tokens/s), p99 {row['p99_ms']:.2f},"
        f" floor {row['floor_ms']:.2f};"
        f" {row['misses_per_token']:.1f} misses and {row['swaps_per_token']:.1f} swaps a token"
    )
    if (base := row["all_resident_ms"]) and row["miss_floor_ms"]:
        cost = (row["ms_per_token"] - base) / row["miss_floor_ms"]
        line += f"; {row['ms_per_token'] / base:.2f} x all resident, or that + {cost:.2f} x missed bytes / bandwidth"
    return line


def _disk(row: Row) -> str:
    if "disk_bytes" not in row:
        return ""
    line = f"; {row['disk_bytes'] / 1e6:.1f} MB from a disk of {row['disk_bandwidth'] / 1e9:.1f} GB/s"
    if floor := row["disk_floor_ms"]:
        line += f", {row.get('ms_per_token', row.get('ms')) / floor:.2f} x its floor of {floor:.2f} ms"
    return line


def _drafts(row: Row) -> str:
    rates = (
        f"with {own['planted_acceptance']:.0%} planted acceptance {own['ms_per_token']:.2f}, {own['speedup']:.2f} x the"
        f" speed ({own['drafts_per_step']:.2f} drafts and {own['tokens_per_step']:.2f} tokens a step)"
        for own in row["planted"]
    )
    layer = "with its draft layer" if row["draft_layer"] else "with no draft layer"
    line = f"{row['sequences']} at once, {layer}: {row['ms_per_token']:.2f} ms/token without drafts; {'; '.join(rates)}"
    if steps := row["ms_per_step"]:
        line += f"; a step of 1 to {len(steps)} tokens {' / '.join(f'{ms:.2f}' for ms in steps)} ms"
    return line


def _block(row: Row) -> str:
    return (
        f"{row['tokens']}-token call: {row['us_per_layer']:.1f} us/layer, floor {row['floor_us']:.1f};"
        f" {row['floor_us'] / row['us_per_layer']:.0%} of the memory bandwidth"
    )


def _prompt(row: Row) -> str:
    line = f"{row['tokens']} tokens: {row['ms']:.1f} ms ({1e3 * row['tokens'] / row['ms']:.0f} tokens/s)"
    if row.get("missed_bus_ms") and row["bus_ms"]:  # With all resident, a prompt that borrows slots still misses.
        line += f", {row['ms'] / row['bus_ms']:.2f} x bytes off the GPU / bus"
    if row.get("missed_bus_ms"):
        line += f", {row['ms'] / row['missed_bus_ms']:.2f} x missed bytes / bus"
    return f"{line}; of {row['experts_off_gpu']} experts without a slot, {_reads(row)}"


def _batch(row: Row) -> str:
    speed = f"{row['ms_per_step']:.2f} ms/step, {row['tokens_per_second']:.0f} tokens/s"
    return f"{row['sequences']} sequences: {speed}; in the first steps, {_reads(row)}"


def _depth(row: Row) -> str:
    return f"{row['context']} tokens of context: {row['ms_per_token']:.2f} ms/token, {row['added_ms']:+.2f}"


def _prefix(row: Row) -> str:
    return (
        f"{row['tokens']} tokens, {row['cached_tokens']} cached and {row['tokens_from_ram']} of those from RAM:"
        f" {row['ms']:.1f} ms to the first token, against {row['uncached_ms']:.1f} with none cached"
    )


def _agent(row: Row) -> str:
    return (
        f"turns of {row['turn_tokens']} tokens: the first {row['first_turn_ms']:.1f} ms, later ones"
        f" {row['later_turn_ms']:.1f}; {row['new_tokens']} after {row['context']}: {row['new_tokens_ms']:.1f};"
        f" {row['questions']} prompts of {row['question_tokens']} at once: {row['questions_ms']:.1f}"
    )


def _compile(row: Row) -> str:
    return (
        f"{row['programs']} programs: {row['cold_seconds']:.1f} s cold, {row['cached_seconds']:.1f} s from the disk"
        f" cache; then {row['later_compilations']} compilations in {row['requests']} random requests"
    )


def _reads(row: Row) -> str:
    return f"{row['missed_experts']} distinct misses took {row['uploads']} uploads + {row['cpu_experts']} on the CPU"


def _memory(row: Row) -> str:
    peaks = {
        "GPU": (row["gpu_peak_bytes"], row["gpu_limit_bytes"]),
        "host": (row["host_peak_bytes"], row["host_limit_bytes"]),
    }
    return "; ".join(
        f"{name} peak {format_size(peak)}, {'within' if peak <= limit else 'OVER'} {format_size(limit)}"
        for name, (peak, limit) in peaks.items()
        if peak is not None
    )


def _stack(row: Row) -> str:
    return (
        f"misses={row['misses']}: {row['us_per_layer']:.1f} us/layer, floor {row['floor_us']:.1f};"
        f" {row['misses_per_token']:.1f} misses and {row['swaps_per_token']:.1f} swaps a token;"
        f" {row['stats']['hosted_calls']} hosted calls, {row['compilations']} recompiles"
    )


def _peer(row: Row) -> str:
    line = f"{row['peer']}: {row['ms_per_token']:.2f} ms/token ({1e3 / row['ms_per_token']:.1f} tokens/s)"
    line += f" over {row['tokens']} tokens"
    if "misses_per_token" in row:
        line += f"; {row['misses_per_token']:.1f} misses a token"
    if "gpu_memory" in row:
        line += f", in {format_size(row['gpu_bytes'])} of {format_size(row['gpu_memory'])}"
    if "cache_cpu_share" in row:
        line += f", with {row['cache_cpu_share']:.0%} of its cache's misses on the CPU ({row['threads']} threads)"
    for part in ("prompt", "long"):
        if ms := row.get(f"{part}_ms"):
            tokens = row[f"{part}_tokens"]
            line += f"; {tokens}-token prompt {ms:.1f} ms ({1e3 * tokens / ms:.0f} tokens/s)"
    if "routing_agreement" in row:
        line += f"; {row['routing_agreement']:.2%} of its choices follow the trace"
    return line


def _perplexity(row: Row) -> str:
    line = f"{row['perplexity']:.4f} over {row['tokens']} tokens, with {row['experts']} experts"
    if "kl" in row:
        line += f"; KL divergence {row['kl']:.5f} +/- {row['kl_standard_error']:.5f} over {row['kl_tokens']} tokens,"
        line += f" with the same top token at {row['same_top_token']:.1%}"
    return line


_LINES = {
    "perplexity": _perplexity,
    "decode": _decode,
    "drafts": _drafts,
    "block": _block,
    "prompt": _prompt,
    "long": _prompt,
    "batch": _batch,
    "depth": _depth,
    "prefix": _prefix,
    "agent": _agent,
    "compile": _compile,
    "memory": _memory,
    "stack": _stack,
    "peers": _peer,
}
