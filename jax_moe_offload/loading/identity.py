"""A digest of all that decides what a model writes to its KV cache. Saved prefixes are found by it."""

import hashlib
from pathlib import Path

import jax
import numpy as np

from jax_moe_offload.checkpoint.folder import file_version
from jax_moe_offload.checkpoint.gguf import GgufTensors
from jax_moe_offload.checkpoint.tensors import Shards
from jax_moe_offload.loading.setup import Setup
from jax_moe_offload.models import Model
from jax_moe_offload.native import core
from jax_moe_offload.ops.linear import LowRank


def check_has_identity(setup: Setup) -> None:
    if not isinstance(setup.checkpoint.tensors, Shards | GgufTensors):
        raise ValueError("prefix_folder knows weights by their files, and this checkpoint has none; leave it out")


def identity(setup: Setup, model: Model) -> bytes:
    """Weights and the library's own code count by their files' versions, so a copy of either has another identity."""
    tensors, layout, options = setup.checkpoint.tensors, setup.plan.layout, model.pool.options
    assert isinstance(tensors, Shards | GgufTensors)
    code = [Path(core.__file__), *sorted(Path(__file__).parents[1].rglob("*.py"))]
    facts = (
        tensors.file_versions(),
        setup.vision and (setup.vision.tower, setup.vision.tensors.file_versions()),
        setup.checkpoint.config,
        (model.dtype.name, setup.quantize, model.decoder.quantize_dense, layout.kv_dtype, layout.chunk),
        (layout.page_bytes, layout.row_bytes),
        (options.activations, options.misses, options.cpu_tier, len(model.pool.devices)),
        (jax.__version__, model.pool.device.device_kind, model.pool.device.client.platform_version),
        list(map(file_version, code)),
    )
    digest = hashlib.sha256(repr(facts).encode())
    for path, node in jax.tree.leaves_with_path(model.weights, is_leaf=lambda node: isinstance(node, LowRank)):
        for array in jax.tree.leaves(node) if isinstance(node, LowRank) else ():
            digest.update(f"{path} {array.shape}".encode() + np.asarray(array).tobytes())
    return digest.digest()
