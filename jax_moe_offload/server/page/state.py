"""What the page shows of the server. It holds no text of any request."""

import asyncio
import base64
import time

import numpy as np

from jax_moe_offload.generation import LLM
from jax_moe_offload.server.exchange import Json
from jax_moe_offload.server.service import Service

_ABSENT, _SLOT, _RAM, _DISK = range(4)  # as in static/expert-map.js


async def state(service: Service, with_pool: bool) -> Json:
    if service.model is None:
        return {"model": service.settings.model, "loading": service.loading._asdict()}
    model = service.ready_model()
    requests = [{"number": entry.number, **entry.tally()._asdict()} for entry in service.answering]
    return {
        "model": model.name,
        "context": model.llm.plan.max_context,
        "sees": model.llm.sees_images,
        "sampling": model.sampling,
        "seconds": time.monotonic(),
        "written": service.written + sum(request["written"] for request in requests),
        "requests": requests,
        "pool": await asyncio.to_thread(_pool, model.llm) if with_pool else None,  # It waits for a copy from the GPU.
    }


def _pool(llm: LLM) -> Json:
    """Each expert is 32 bits: how often it has been chosen, above two bits for its place."""
    pool, plan, stats = llm.pool, llm.plan, llm.pool.stats()
    assert stats.usage is not None and stats.placement is not None
    in_ram = pool.cached() if plan.host == "disk" else True
    places = np.where(stats.placement, _SLOT, np.where(in_ram, _RAM, _DISK))
    places[~pool.shape.present(pool.layers)] = _ABSENT
    return {
        "gpu": pool.device.device_kind if plan.gpu else None,
        "counters": stats.counters(),
        "memory": llm.memory()._asdict(),
        "layers": pool.layers,
        "experts": base64.b64encode((stats.usage << 2 | places).astype("<u4").tobytes()).decode(),
    }
