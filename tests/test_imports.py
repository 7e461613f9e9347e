"""Imports point one way, in the order that docs/architecture.md gives."""

import ast
from pathlib import Path

import jax_moe_offload

PACKAGE = Path(jax_moe_offload.__file__).parent
ORDER = (
    *("cli", "bench", "generation", "models", "linen", "layers", "checkpoint", "pool", "placement", "store", "native"),
    *("checks", "plotting", "sizes", "errors"),
)


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [f"{prefix}{alias.name}" for alias in node.names]
            yield from (name.split(".")[1] for name in names if name.startswith("jax_moe_offload."))


def test_no_part_imports_one_above_it():
    upward = [
        f"{path.relative_to(PACKAGE)} imports {other}"
        for path in PACKAGE.rglob("*.py")
        if not (part := path.relative_to(PACKAGE).parts[0].removesuffix(".py")).startswith("__")
        for other in imported_parts(path)
        if ORDER.index(other) < ORDER.index(part)
    ]
    assert not upward
