"""LoRA adapters as files: PEFT's folders, and llama.cpp's GGUFs."""

import os

from jax_moe_offload.checkpoint.adapters.llama_cpp import read_llama_cpp
from jax_moe_offload.checkpoint.adapters.pair import Pair, Shapes
from jax_moe_offload.checkpoint.adapters.peft import read_peft, write_peft
from jax_moe_offload.checkpoint.config import Config
from jax_moe_offload.checkpoint.folder import ADAPTER_CONFIG, HUB_ID, Folder, expanded
from jax_moe_offload.checkpoint.gguf import Location, locate
from jax_moe_offload.checkpoint.gguf.header import is_gguf
from jax_moe_offload.errors import CheckpointError

__all__ = ["Pair", "read_adapter", "write_peft"]


def read_adapter(source: str | os.PathLike[str], config: Config, family: str, shapes: Shapes) -> dict[str, Pair]:
    """The pairs by the names in `shapes`, as safetensors would order their rows. Anything else in it is an error."""
    advice = "give a PEFT folder, its Hub id or a GGUF adapter"
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"adapter={source!r} is not a path or a string; {advice}")
    path = expanded(source)
    is_named = isinstance(source, str) and HUB_ID.fullmatch(source.partition(":")[0])
    if not (is_gguf(path) or (source and path.is_dir()) or (is_named and not path.exists())):
        raise CheckpointError(
            f"adapter={str(source)!r} is {'another kind of file' if path.is_file() else 'missing'}; {advice}"
        )
    found = Folder(path) if (path / ADAPTER_CONFIG).is_file() else locate(source, None)
    if isinstance(found, Location) and found.folder.snapshot and ":" not in str(source):
        found = found.folder if ADAPTER_CONFIG in found.folder.files() else found
    pairs = (
        read_peft(found, config, shapes) if isinstance(found, Folder) else read_llama_cpp(found, config, family, shapes)
    )
    if not pairs:
        raise CheckpointError(f"adapter={str(source)!r} has no tensor for the text model; {advice}")
    return pairs
