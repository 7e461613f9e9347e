"""Joins a program's neighbouring native operations into chains.

XLA starts no custom call before the last has ended. Within one, a GPU kernel starts while the one before it runs, and
loads its weights meanwhile. Where every operation has a kernel, a whole decode step becomes one call.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jax_moe_offload.native.chain import Chain, Link, Role, View, chain_p

_VIEWS = "reshape", "squeeze", "broadcast_in_dim", "slice"  # Those that keep the size move no element.


def fuse(jaxpr: Jaxpr) -> Jaxpr:
    """Merges each run of native operations into one chain.

    Any other equation moves ahead of the chain or, if it reads one of the chain's results, ends it.
    """
    jaxpr = _without_unread(jaxpr)
    readers = [*(equation.invars for equation in jaxpr.eqns), jaxpr.outvars]
    last_read = {id(variable): index for index, variables in enumerate(readers) for variable in variables}
    equations, run = [], _Run()
    for index, equation in enumerate(jaxpr.eqns):
        if run.must_end_before(equation):
            equations += run.finish(last_read, index)
            run = _Run()
        if not run.take(equation):
            equations.append(equation)
    return jaxpr.replace(eqns=[*equations, *run.finish(last_read, len(jaxpr.eqns))])


def _without_unread(jaxpr: Jaxpr) -> Jaxpr:
    """Removes dead code, which XLA could no longer do once it is a link of a chain."""
    read, kept = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not read.isdisjoint(map(id, equation.outvars)):
            read.update(map(id, equation.invars))
            kept.append(equation)
    return jaxpr.replace(eqns=kept[::-1])


class _Run:
    """A chain that is being built. Variables are keyed by their `id`, since literals have no hash."""

    def __init__(self) -> None:
        self._calls: list[JaxprEqn] = []
        self._views: list[JaxprEqn] = []
        self._links: list[Link] = []
        self._arguments: dict[Hashable, Any] = {}
        self._owner: dict[int, int] = {}  # for each variable that the run computes, the result whose memory it is

    def must_end_before(self, equation: JaxprEqn) -> bool:
        if equation.primitive is not chain_p:
            return self._computes(equation.invars) and not _is_view(equation)
        # A kernel waits for the one before it only to read its inputs. And a chain has one handle.
        (link,), (handle, *variables) = equation.params["chain"].links, equation.invars
        named = zip(link.operands, variables, strict=True)
        read_early = [variable for name, variable in named if link.roles[name] is not Role.INPUT]
        return self._computes(read_early) or any(call.invars[0] is not handle for call in self._calls[:1])

    def take(self, equation: JaxprEqn) -> bool:
        if equation.primitive is chain_p:
            self._add_call(equation)
        elif self._computes(equation.invars):
            self._views.append(equation)
            self._owner[id(equation.outvars[0])] = self._owner[id(equation.invars[0])]
        else:
            return False
        return True

    def finish(self, last_read: dict[Any, int], index: int) -> list[JaxprEqn]:
        """The chain, and then the views of its results that are read from equation `index` on."""
        if not self._calls:
            return []
        wanted: set[Hashable] = {variable for variable in self._owner if last_read.get(variable, -1) >= index}
        for view in reversed(self._views):
            if id(view.outvars[0]) in wanted:
                wanted.add(id(view.invars[0]))
        wanted |= {link.results[name].value for link in self._links for name in link.state}
        outputs = [variable for call in self._calls for variable in call.outvars if id(variable) in wanted]
        chain = Chain(tuple(self._arguments), tuple(self._links), tuple(map(_view, outputs)))
        call = self._calls[0].replace(invars=list(self._arguments.values()), outvars=outputs, params={"chain": chain})
        return [call, *(view for view in self._views if id(view.outvars[0]) in wanted)]

    def _computes(self, variables: list[Any]) -> bool:
        return any(id(variable) in self._owner for variable in variables)

    def _add_call(self, call: JaxprEqn) -> None:
        (link,), (handle, *variables) = call.params["chain"].links, call.invars
        self._arguments[id(handle)], operands = handle, {}
        for name, variable in zip(link.operands, variables, strict=True):
            # State is an argument apart, so that XLA copies it if anything else reads it.
            value = object() if link.roles[name] is Role.STATE else self._owner.get(id(variable), id(variable))
            if id(variable) not in self._owner:
                self._arguments[value] = variable
            operands[name] = _view(variable)._replace(value=value)
        self._owner |= {id(variable): id(variable) for variable in call.outvars}
        results = dict(zip(link.results, map(_view, call.outvars), strict=True))
        link = dataclasses.replace(link, operands=operands, results=results)
        for index in range(-_deferrable(link, self._links), 0):
            self._links[index] = dataclasses.replace(self._links[index], deferred=True)
        self._links.append(dataclasses.replace(link, independent=_is_independent(link, self._links)))
        self._calls.append(call)


def _view(variable: Var | Literal) -> View:
    array: Any = variable.aval
    return View(id(variable), array.shape, array.dtype)


def _is_view(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    if name not in _VIEWS or (name == "reshape" and equation.params["dimensions"]):
        return False
    return _view(equation.invars[0]).nbytes == _view(equation.outvars[0]).nbytes


def _deferrable(link: Link, before: list[Link]) -> int:
    """How many of the last links can run inside this one's first kernel; see ffi/handlers/cuda_chain.cc."""
    operations = [earlier.operation for earlier in (*before[-2:], link)]
    if operations[-2:] == ["add_norm", "linear"]:
        normed, x = before[-1].results.get("normed"), link.operands["x"]
        return int(normed is not None and x.value == normed.value and x.shape[-1] == normed.shape[-1])
    if operations[-2:] == ["linear", "linear"]:  # Two layers with one input can share a kernel, but no third.
        is_free = not before[-1].independent and operations[:-2] != ["linear"]
        return int(is_free and link.operands["x"] == before[-1].operands["x"])
    if operations[-2:] != ["route", "experts"]:
        return 0
    if any(link.operands[name].value != before[-1].results[name].value for name in ("ids", "weights")):
        return 0
    activates = operations[0] == "activate" and not (_reads(before[-1], before[-2]) or _reads(link, before[-2]))
    return 1 + activates


def _reads(link: Link, earlier: Link) -> bool:
    return not {view.value for view in link.operands.values()}.isdisjoint(v.value for v in earlier.results.values())


def _is_independent(link: Link, before: list[Link]) -> bool:
    """Whether a link is a shared expert's last product, which may run beside the routed experts before it.

    It need not wait for its input: the experts' kernels let it start only once all earlier links have ended.
    """
    follows_experts = [earlier.operation for earlier in before[-1:]] == ["experts"]
    return link.operation == "linear" and follows_experts and not _reads(link, before[-1])
