"""A peer: llama.cpp. `llama_bench` times it on a real GGUF, and `replay` on random weights with a trace's routing."""

import subprocess

LLAMA_CPP = "llama.cpp"

_ERROR_CHARACTERS = 400


def program_error(program: str, status: int, errors: str) -> RuntimeError:
    ending = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
    return RuntimeError(f"{program} {ending}: {errors.strip()[-_ERROR_CHARACTERS:] or 'it gave no reason'}")


def run_program(name: str, command: list[str], environment: dict[str, str] | None = None) -> str:
    """Returns what it printed."""
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", env=environment
    )
    if result.returncode:
        raise program_error(name, result.returncode, result.stderr)
    return result.stdout
