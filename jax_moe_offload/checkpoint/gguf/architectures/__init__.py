"""llama.cpp's architectures: for each, the family that runs it, how its metadata is read, and its tensors."""

from jax_moe_offload.checkpoint.gguf.architectures import (
    deepseek,
    granite,
    inkling,
    mixed_streams,
    nemotron,
    plain,
    qwen,
    sliding,
)

_MODULES = deepseek, granite, inkling, mixed_streams, nemotron, plain, qwen, sliding

ARCHITECTURES = dict(sorted(item for module in _MODULES for item in module.ARCHITECTURES.items()))
