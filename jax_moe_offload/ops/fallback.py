"""Tells the user when a block's sizes keep it from its GPU kernel."""

import functools
import logging

from jax_moe_offload.native.runtime import Runtime


def report_fallback(runtime: Runtime, block: str) -> None:
    if runtime.gpu:
        _log_once(block)


@functools.cache
def _log_once(block: str) -> None:
    logging.getLogger(__name__).warning("no GPU kernel takes %s, so it runs in plain JAX, which is slower", block)
