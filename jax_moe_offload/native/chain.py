"""Native operations that run one after another in one XLA custom call. ffi/handlers/chain.h is the other side."""

import collections
import dataclasses
import enum
import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

_ALIGNMENT = 256
_LISTED, _ABSENT = -1, -2  # in the place of a buffer
_XLA_TYPES = {"int32": 4, "uint8": 6, "uint16": 7, "uint32": 8, "float16": 10, "float32": 11, "bfloat16": 16}


class Role(enum.StrEnum):
    """What a kernel may do with an array.

    On a GPU a kernel starts while the one before it still runs. It reads what it can, and then waits for that one.
    """

    INPUT = enum.auto()  # Read after the wait, so an earlier link of the chain may compute it.
    EARLY = enum.auto()  # May be read before the wait, so it must be complete when the chain starts.
    WEIGHT = enum.auto()  # As EARLY. It may also be passed by its index; see `Runtime.listed`.
    STATE = enum.auto()  # May be read before the wait, and is updated in place.
    RESULT = enum.auto()
    BLANK = enum.auto()  # Scratch through which a kernel's blocks pass values; see ffi/cuda/blank.h.


class View(NamedTuple):
    """An array in the memory of `value`, which is an argument of the chain or a result of one of its links."""

    value: Hashable
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclasses.dataclass(frozen=True, eq=False)
class Link:
    """One operation, with its arrays by name. State is among both its operands and its results."""

    operation: str
    roles: Mapping[str, Role]  # of all the arrays that it declares, absent ones too
    operands: Mapping[str, View]
    results: Mapping[str, View]
    listed: Mapping[str, View] = dataclasses.field(default_factory=dict)  # weights, whose values are their indices
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    blanks: Mapping[str, View] = dataclasses.field(default_factory=dict)
    independent: bool = False  # On a GPU it runs beside the link before it.
    deferred: bool = False  # It runs inside the first kernel of the next link that is not deferred.

    @property
    def state(self) -> list[str]:
        return [name for name in self.operands if self.roles[name] is Role.STATE]


@dataclasses.dataclass(frozen=True, eq=False)
class Chain:
    """Links that run in one custom call. Its first argument is a runtime's handle.

    Values that pass between its links, and that it does not return, lie in one workspace.
    """

    arguments: tuple[Hashable, ...]
    links: tuple[Link, ...]
    results: tuple[View, ...]

    def __call__(self, *arguments: Any) -> list[jax.Array]:
        return chain_p.bind(*arguments, chain=self)

    def custom_call(self, *arguments: Any) -> list[jax.Array]:
        values = [*self.arguments, *(view.value for view in self.results)]
        buffers = {value: index for index, value in enumerate(values)}
        offsets, workspace_bytes = self._workspace(buffers)
        # Blanks are made once, when the chain starts, so they share no memory.
        blanks, blanks_start = {}, workspace_bytes
        for index, link in enumerate(self.links):
            for name, view in link.blanks.items():
                blanks[index, name] = workspace_bytes
                workspace_bytes += _aligned(view.nbytes)
        attributes = {"links": np.int32(len(self.links)), "blank_bytes": np.int32(workspace_bytes - blanks_start)}
        aliases = {}

        def describe(index: int, name: str) -> list[int]:
            link = self.links[index]
            if (view := link.results.get(name) or link.operands.get(name)) is not None:
                place = (len(values), offsets[view.value]) if view.value in offsets else (buffers[view.value], 0)
            elif (view := link.listed.get(name)) is not None:
                place = _LISTED, cast(int, view.value)
            elif (view := link.blanks.get(name)) is not None:
                place = len(values), blanks[index, name]
            else:
                return [_ABSENT, 0, 0, 0]
            return [*place, _XLA_TYPES[view.dtype.name], len(view.shape), *view.shape]

        for index, link in enumerate(self.links):
            for name in link.state:
                aliases[buffers[link.operands[name].value]] = buffers[link.results[name].value] - len(arguments)
            names = "".join(f"{role}:{name} " for name, role in link.roles.items())
            views = np.array([number for name in link.roles for number in describe(index, name)], np.int64)
            own: dict[str, Any] = {"operation": link.operation, "names": names, "views": views}
            own |= {"independent": link.independent, "deferred": link.deferred, **link.attributes}
            attributes |= {f"{index}.{name}": _typed(value) for name, value in own.items()}
        results = [jax.ShapeDtypeStruct(view.shape, view.dtype) for view in self.results]
        workspace = jax.ShapeDtypeStruct((workspace_bytes // _ALIGNMENT, _ALIGNMENT), np.uint8)
        call = jax.ffi.ffi_call("jmo_chain", [*results, workspace], input_output_aliases=aliases)
        return list(call(*arguments, **attributes)[:-1])

    def _workspace(self, elsewhere: Mapping[Hashable, int]) -> tuple[dict[Hashable, int], int]:
        """Each value's offset, and the whole size. A value's memory serves the next of its size once it is dead."""
        last_use: dict[Hashable, int] = {}
        for index, link in enumerate(self.links):
            first = index - link.independent
            while first and self.links[first - 1].deferred:
                first -= 1
            for running in self.links[first : index + 1]:
                last_use |= {view.value: index for view in (*running.operands.values(), *running.results.values())}
        offsets, total = {}, 0
        free: dict[int, list[int]] = collections.defaultdict(list)  # offsets, by size
        dying: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)  # sizes and offsets, by last use
        for index, link in enumerate(self.links):
            for view in link.results.values():
                if view.value in elsewhere:
                    continue
                size = _aligned(view.nbytes)
                if not free[size]:
                    free[size].append(total)
                    total += size
                offsets[view.value] = free[size].pop()
                dying[last_use[view.value]].append((size, offsets[view.value]))
            for size, offset in dying.pop(index, ()):
                free[size].append(offset)
        return offsets, total


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _typed(value: Any) -> Any:
    if isinstance(value, np.ndarray | str):
        return value
    return np.int32(value) if isinstance(value, int) else np.float32(value)


def _run(*arguments: Any, chain: Chain) -> list[jax.Array]:
    return chain.custom_call(*arguments)


chain_p = Primitive("jmo_chain")
chain_p.multiple_results = True
chain_p.def_impl(_run)
chain_p.def_abstract_eval(lambda *_, chain: [jax.core.ShapedArray(view.shape, view.dtype) for view in chain.results])
mlir.register_lowering(chain_p, mlir.lower_fun(_run, multiple_results=True))
