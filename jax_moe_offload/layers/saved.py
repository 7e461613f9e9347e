"""Makes `jax.checkpoint` keep a value for the backward pass instead of computing it again."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

_saved = Primitive("saved_by_checkpoint")
_saved.def_impl(lambda value: value)
_saved.def_abstract_eval(lambda value: value)
mlir.register_lowering(_saved, lambda context, value: [value])
ad.deflinear2(_saved, lambda cotangent, value: [cotangent])
batching.defvectorized(_saved)


def _split(policy: Any, unknown: Sequence[bool], in_backward: Sequence[bool], equation: JaxprEqn) -> tuple[Any, ...]:
    """Returns the forward and backward equations, `unknown` and `in_backward` of the result, and new residuals.

    JAX saves a result that is not in the backward pass if that pass needs it, and then drops what computed it there.
    """
    if unknown[0]:
        return None, equation, [True], [True], []
    return equation, None, [False], [False], []


partial_eval.partial_eval_jaxpr_custom_rules[_saved] = _split


def saved(value: jax.Array) -> jax.Array:
    """The identity. It overrides the checkpoint's policy."""
    return _saved.bind(value)
