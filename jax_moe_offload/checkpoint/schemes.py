"""Which scheme of quantisation a config gives to each of a model's matrices."""

import dataclasses
import fnmatch
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.store.formats import GROUPED, GROUPS, Format, Formats

# A config names modules as the whole model has them, and a multimodal one nests the text model in either way.
_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "backbone.")
_GATES = ("gate", "router", "shared_expert_gate")

Matcher = Callable[[str], bool]  # of a module's name, such as "model.layers.0.self_attn.q_proj"


class Scheme(NamedTuple):
    """A `Format` before it is fitted to a matrix. A `group` of 0 is a whole row, or the whole matrix."""

    packing: str
    group: int = 0
    scale_dtype: str = ""
    zeros: bool = False

    def format(self, name: str, shape: tuple[int, int]) -> Format:
        """A group that is too long for the kernels, or that leaves a ragged end, is cut into equal shorter ones."""
        columns, longest = shape[1], GROUPS[-1]
        group = math.gcd(self.group, columns, longest) if 0 < self.group < columns else longest
        try:
            if self.packing in GROUPED:
                return Format(self.packing, group, self.scale_dtype, self.zeros)
            return Format(self.packing)
        except ValueError as error:
            raise CheckpointError(f"{name}, of shape {list(shape)}, cannot be read: {error}") from error


@dataclasses.dataclass(frozen=True)
class Quantization:
    """A `FormatSource` that goes by a config. The first rule that matches a module counts, and None is for floats."""

    method: str
    rules: Sequence[tuple[Matcher, Scheme | None]]
    zero_offset: int = 0  # what is added to a stored zero point
    zeros_carry: bool = False  # It is added to a word of them at once, so one that overflows adds 1 to the next.

    def scheme(self, name: str) -> Scheme | None:
        module = name.removesuffix(".weight")
        names = [prefix + module.removeprefix("model.") for prefix in _PREFIXES] if "." in module else [module]
        return next((scheme for matches, scheme in self.rules if any(map(matches, names))), None)

    def format(self, name: str, shape: tuple[int, int]) -> Format | None:
        scheme = self.scheme(name)
        return scheme.format(name, shape) if scheme else None

    def expert_formats(self, block: str, experts: int, hidden: int, width: int) -> Formats | None:
        parts = ("w1", "w3", "w2") if block.endswith("block_sparse_moe") else ("gate_proj", "up_proj", "down_proj")
        shapes = (width, hidden), (width, hidden), (hidden, width)
        names = (f"{block}.experts.0.{part}.weight" for part in parts)
        return layer_formats([self.format(*matrix) for matrix in zip(names, shapes, strict=True)], "bfloat16")


def layer_formats(formats: Sequence[Format | None], plain: str) -> Formats | None:
    """Those of gate, up and down, where None stands for floats of the dtype `plain`."""
    gate, up, down = (found or Format(plain) for found in formats)
    return (gate, up, down) if any(formats) else None


def is_embedding(module: str) -> bool:
    return module.endswith(".embed_tokens")


def is_linear(module: str) -> bool:
    """Leaves out routers, as quantisers do: a small error in one picks another expert."""
    return not is_embedding(module) and module.rpartition(".")[2] not in _GATES and not module.endswith(".router.proj")


def is_layer_linear(module: str) -> bool:
    return is_linear(module) and module != "lm_head"


def paths(patterns: Sequence[str]) -> Matcher:
    """Each pattern is a glob, or a run of whole parts of a name. Either also matches the modules inside its own."""
    literals = set(patterns)
    globs = [re.compile(fnmatch.translate(pattern)) for pattern in patterns if "*" in pattern]

    def matches(module: str) -> bool:
        parts = module.split(".")
        runs = (".".join(parts[begin:end]) for begin, end in itertools.combinations(range(len(parts) + 1), 2))
        if not literals.isdisjoint(runs):
            return True
        return any(glob.match(parent) for parent in itertools.accumulate(parts, "{}.{}".format) for glob in globs)

    return matches


def substrings(patterns: Sequence[str]) -> Matcher:
    return lambda module: any(pattern in module for pattern in patterns)


def names_or_expressions(patterns: Sequence[str]) -> Matcher:
    """Each pattern is a whole name, or "re:" and a regular expression for a name's start. Raises `re.error`."""
    literals = set(patterns)
    expressions = [re.compile(pattern.removeprefix("re:")) for pattern in patterns if pattern.startswith("re:")]
    return lambda module: module in literals or any(expression.match(module) for expression in expressions)
