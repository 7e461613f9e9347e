"""The sizes and formats of a pool's experts, layer by layer."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_moe_offload.native import core
from jax_moe_offload.store.activation import Activation
from jax_moe_offload.store.formats import Format, Formats, as_formats, check_packing

FLOAT_DTYPES = frozenset(map(jnp.dtype, ("float32", "bfloat16", "float16")))
MOST_EXPERTS = 65_534  # The routing log has 16 bits for an id, and as many for a layer.

T = TypeVar("T")


def float_dtype(name: str, dtype: DTypeLike) -> np.dtype:
    """Checks that the kernels have this dtype."""
    try:
        found: Any = jnp.dtype(dtype)
    except TypeError:
        found = repr(dtype)
    if found not in FLOAT_DTYPES:
        raise TypeError(f"{name} has dtype {found}; convert it to float32, bfloat16 or float16")
    return found


@dataclasses.dataclass(frozen=True, init=False)
class ExpertShape:
    """`experts` to a layer, each mapping `hidden` values through `width` and back.

    `experts` and `width` may each be a list, with a number for each layer. The attributes are then the largest.
    `packing` is that of `Packed`, or None, or for each layer the formats of gate, up and down: a `Format` or its name.
    In every list, the last layer's entry stands for any later ones. Packed weights decode to float32, which is then the
    `dtype`. Unless the experts are `gated`, they have only up and down.
    """

    experts: int
    hidden: int
    width: int
    dtype: np.dtype
    biases: bool
    activation: Activation
    formats: tuple[Formats, ...]  # none if the experts are plain floats
    gated: bool
    counts: tuple[int, ...]
    widths: tuple[int, ...]

    def __init__(
        self,
        experts: int | Sequence[int],
        hidden: int,
        width: int | Sequence[int],
        dtype: DTypeLike,
        biases: bool = False,
        activation: str | Activation = "silu",
        packing: str | Sequence[Sequence[Format | str]] | None = None,
        gated: bool = True,
    ) -> None:
        if not isinstance(hidden, Integral):
            raise TypeError(f"hidden={hidden!r} is not a size; give a whole number")
        counts, widths = _by_layer("experts", experts), _by_layer("width", width)
        fewest = 0 if isinstance(experts, Sequence) else 1  # On a mesh, a device may have none of a layer's.
        if not (
            counts and widths and fewest <= min(counts) <= max(counts) <= MOST_EXPERTS and min(hidden, *widths) > 0
        ):
            raise ValueError(
                f"a layer of {experts} experts of {hidden} x {width} cannot run; "
                f"it needs 1 to {MOST_EXPERTS} experts and sizes above 0"
            )
        activation = Activation.named(activation)
        if activation.offset and not gated:
            raise ValueError(f"{activation} adds its offset to what the gate multiplies; give these experts a gate")
        if isinstance(packing, str):
            check_packing(packing)
            packing = [(Format(packing),) * 3]
        dtype = float_dtype("an expert", np.float32 if packing else dtype)
        formats = tuple(layer if gated else (layer[1], *layer[1:]) for layer in map(as_formats, packing or ()))
        biases, gated = bool(biases), bool(gated)
        values = max(1, *counts), hidden, max(widths), dtype, biases, activation, formats, gated, counts, widths
        for field, value in zip(dataclasses.fields(self), values, strict=True):
            object.__setattr__(self, field.name, value)

    def __str__(self) -> str:
        traits = f"{'with' if self.biases else 'without'} biases{'' if self.gated else ' and with no gate'}"
        return f"{self.experts} {self.format} experts of {self.hidden} x {self.width} {traits}, {self.activation}"

    @property
    def packing(self) -> str | None:
        """The names of all the formats."""
        return "+".join(dict.fromkeys(str(format) for layer in self.formats for format in layer)) or None

    @property
    def format(self) -> str:
        return self.packing or self.dtype.name

    def experts_of(self, layer: int) -> int:
        return _entry(self.counts, layer)

    def width_of(self, layer: int) -> int:
        return _entry(self.widths, layer)

    def formats_of(self, layer: int) -> Formats:
        return _entry(self.formats, layer) if self.formats else (Format(self.dtype.name),) * 3

    def present(self, layers: int) -> np.ndarray:
        """Bool [layers, experts]: false where a layer has fewer experts than the most."""
        return np.arange(self.experts) < np.array(list(map(self.experts_of, range(layers))), int)[:, None]

    def with_layer(self, layer: int, added: "ExpertShape") -> "ExpertShape":
        """A pool's shape once it has that layer. Layers may differ in experts and width, and packed ones in formats."""
        formats = added.formats_of(0)
        takes_formats = formats == self.formats_of(layer) or (self.formats and added.formats)
        if added._frame != self._frame or not takes_formats:
            raise ValueError(f"this layer has {added}, but the pool holds {self}; give it its own pool")
        counts, widths = _with_entry(self.counts, layer, added.counts[0]), _with_entry(self.widths, layer, added.width)
        return self._with(counts, widths, self.formats and _with_entry(self.formats, layer, formats))

    def share(self, position: int, devices: int) -> "ExpertShape":
        """The shape of the experts that one device of a mesh axis owns: those with `id % devices == position`."""
        return self._with([len(range(position, count, devices)) for count in self.counts], self.widths, self.formats)

    def _with(self, counts: Sequence[int], widths: Sequence[int], formats: Sequence[Formats]) -> "ExpertShape":
        return ExpertShape(counts, self.hidden, widths, self.dtype, self.biases, self.activation, formats, self.gated)

    @property
    def _frame(self) -> tuple[Any, ...]:
        return self.hidden, self.biases, self.activation, self.gated

    @functools.cached_property
    def native(self) -> core.Shape:
        return self.native_with(int8_activations=False)

    def native_with(self, int8_activations: bool) -> core.Shape:
        activation, tiled = self.activation.native(self.gated), bool(self.formats)
        sizes, dtype = (self.experts, self.hidden, self.width), core.DType[self.dtype.name]
        return core.Shape(*sizes, tiled, dtype, tiled and int8_activations, self.biases, activation)

    def packings(self, layer: int) -> list[core.Packing]:
        if self.formats:
            return [format.native for format in self.formats_of(layer)]
        return [core.Packing.plain(core.DType[self.dtype.name])] * 3

    def kind(self, layer: int) -> core.Kind:
        """Where the parts of a layer's records lie."""
        return self.native.kind(self.experts_of(layer), self.width_of(layer), *self.packings(layer))

    def layer_record_bytes(self, layer: int) -> int:
        return self.kind(layer).offset(3)

    def mean_record_bytes(self, layers: int) -> int:
        counts = list(map(self.experts_of, range(layers)))
        total = sum(count * _entry(self._record_sizes, layer) for layer, count in enumerate(counts))
        return -(-total // sum(counts)) if total else self.record_bytes

    @property
    def record_bytes(self) -> int:
        """The size of the largest record."""
        return max(self._record_sizes)

    @functools.cached_property
    def slot_sizes(self) -> tuple[int, ...]:
        """The sizes of the records, rising. If there are too many, those that save the least padding are dropped."""
        sizes = sorted(set(self._record_sizes))

        def padding(without: int) -> int:
            fewer = sizes[:without] + sizes[without + 1 :]
            return sum(fewer[bisect.bisect_left(fewer, size)] - size for size in self._record_sizes)

        while len(sizes) > core.SIZE_CLASSES:
            del sizes[min(range(len(sizes) - 1), key=padding)]
        return tuple(sizes)

    def size_classes(self, layers: int, slot_sizes: Sequence[int]) -> tuple[int, ...]:
        """For each layer, the index of the smallest of these slots that hold its records."""
        return tuple(bisect.bisect_left(slot_sizes, _entry(self._record_sizes, layer)) for layer in range(layers))

    @functools.cached_property
    def _record_sizes(self) -> tuple[int, ...]:
        return tuple(map(self.layer_record_bytes, range(max(len(self.formats), len(self.widths)))))

    def scratch_bytes(self, tokens: int, top_k: int, backward: bool = False) -> int:
        """What one call takes from XLA on a GPU."""
        return self.native.scratch_bytes(tokens, top_k, backward)


def _by_layer(name: str, numbers: int | Sequence[int]) -> tuple[int, ...]:
    """A number for each layer, without the repeats at the end, so that equal shapes compare equal."""
    listed = tuple(numbers) if isinstance(numbers, Sequence) else (numbers,)
    if not all(isinstance(number, Integral) for number in listed):
        raise TypeError(f"{name}={numbers!r} is not a size; give a whole number, or a list with one for each layer")
    repeats = len(list(itertools.takewhile(lambda number: number == listed[-1], reversed(listed))))
    return listed[: len(listed) - repeats + 1]


def _entry(by_layer: Sequence[T], layer: int) -> T:
    return by_layer[min(layer, len(by_layer) - 1)]


def _with_entry(by_layer: tuple[T, ...], layer: int, value: T) -> tuple[T, ...]:
    if _entry(by_layer, layer) == value:
        return by_layer
    return *(_entry(by_layer, earlier) for earlier in range(layer)), value, *by_layer[layer + 1 :]
