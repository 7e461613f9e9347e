"""llama.cpp's `mmproj` files, presented as the image encoders that they were converted from."""

import os
import re
from pathlib import PurePosixPath

import numpy as np

from jax_moe_offload.checkpoint.config import Config
from jax_moe_offload.checkpoint.folder import Folder, expanded
from jax_moe_offload.checkpoint.gguf.conversion import Stored
from jax_moe_offload.checkpoint.gguf.files import Files
from jax_moe_offload.checkpoint.gguf.locate import Location
from jax_moe_offload.checkpoint.gguf.tensors import GgufTensors
from jax_moe_offload.errors import CheckpointError

_PROJECTORS = {"gemma4": "gemma4v", "qwen3_5_moe": "qwen3vl_merger", "qwen4_exp": "qwen3vl_merger"}
_BEST_FIRST = "BF16", "F16", "F32"  # The encoders were published in bfloat16.
_QWEN_PATCHES = "model.visual.patch_embed.proj.weight"
_GEMMA_PATCHES = "model.vision_tower.patch_embedder.input_proj.weight"
_OUTSIDE_LAYERS = {
    "model.visual.patch_embed.proj": "v.patch_embd",
    "model.visual.pos_embed": "v.position_embd",
    "model.visual.merger.norm": "v.post_ln",
    "model.visual.merger.linear_fc1": "mm.0",
    "model.visual.merger.linear_fc2": "mm.2",
    "model.vision_tower.patch_embedder.position_embedding_table": "v.position_embd.weight",
    "model.vision_tower.std_bias": "v.std_bias",
    "model.vision_tower.std_scale": "v.std_scale",
    "model.embed_vision.embedding_projection": "mm.input_projection",
}
_IN_LAYERS = {
    "norm1": "ln1",
    "norm2": "ln2",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
    **{f"self_attn.{part}_proj.linear": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj.linear": "attn_out",
    **{f"mlp.{part}_proj.linear": f"ffn_{part}" for part in ("gate", "up", "down")},
}
_FILE = re.compile(r"(?!\.).*mmproj.*\.gguf", re.IGNORECASE)
_NAME = re.compile(r"(?:.*\.(?:blocks|layers)\.(\d+)\.)?(.*?)(\.weight|\.bias)?")


class Mmproj(GgufTensors):
    """It reads the header alone, until a tensor is asked for."""

    def __init__(self, location: Location) -> None:
        files = Files(location)
        super().__init__(files, files.metadata)
        self._metadata = files.metadata

    def serves(self, family: str, hidden: int) -> bool:
        kind = self._metadata.value("clip.vision.projector_type") or self._metadata.value("clip.projector_type")
        return kind == _PROJECTORS[family] and self._metadata.value("clip.vision.projection_dim") == hidden

    def encoder_config(self) -> Config:
        """It has the keys of both families."""
        tensors, number = self.files.tensors, lambda key: self._metadata.integer(f"clip.vision.{key}")
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        table, head = shapes.get("v.position_embd.weight", ()), shapes.get("v.blk.0.attn_q_norm.weight", ())
        values = {
            "hidden_size": number("embedding_length"),
            "intermediate_size": number("feed_forward_length"),
            "patch_size": number("patch_size"),
            "out_hidden_size": number("projection_dim"),
            "head_dim": head[-1] if head else None,
            "spatial_merge_size": self._metadata.value("clip.vision.spatial_merge_size"),
            "pooling_kernel_size": self._metadata.value("clip.vision.projector.scale_factor"),
            "rms_norm_eps": self._metadata.value("clip.vision.attention.layer_norm_epsilon"),
            "standardize": "v.std_bias" in tensors,
            "use_clipped_linears": any(name.startswith("v.") and name.endswith("input_max") for name in tensors),
            "deepstack_visual_indexes": [name for name in tensors if name.startswith("v.deepstack.")],
            **dict.fromkeys(("depth", "num_hidden_layers"), number("block_count")),
            **dict.fromkeys(("num_heads", "num_attention_heads"), number("attention.head_count")),
            **dict.fromkeys(("num_position_embeddings", "position_embedding_size"), table[-2] if table[1:] else None),
        }
        return Config(values, self.files.origin)

    def processor_config(self) -> Config:
        values = {key: self._metadata.value(f"clip.vision.{key}") for key in ("image_mean", "image_std")}
        return Config(values | {"do_normalize": True}, self.files.origin)

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name == _QWEN_PATCHES:  # It is stored as one matrix for each frame.
            frames = (self._read(f"v.patch_embd.weight{ending}", (*shape[:2], *shape[3:])) for ending in ("", ".1"))
            return np.stack(list(frames), axis=2)
        if name == _GEMMA_PATCHES:  # It is stored with the colours first.
            side = self._metadata.integer("clip.vision.patch_size")
            return self._read("v.patch_embd.weight", (shape[0], 3, side, side)).transpose(0, 2, 3, 1).reshape(shape)
        parts = _NAME.fullmatch(name)
        assert parts is not None
        layer, module, ending = parts.groups("")
        return self._read((f"v.blk.{layer}.{_IN_LAYERS[module]}" if layer else _OUTSIDE_LAYERS[module]) + ending, shape)

    def _read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        return self._read_floats(Stored(name, shape))


def open_mmproj(path: str | os.PathLike[str], family: str, hidden: int) -> Mmproj:
    file = expanded(path)
    if not os.path.isfile(file):
        raise ValueError(f"vision={str(path)!r:.200} is not a file; give the path of an mmproj GGUF, 'auto' or 'off'")
    found = Mmproj(Location(Folder(file.parent), (file.name,)))
    if not found.serves(family, hidden):
        raise CheckpointError(
            f"{file} is not an image encoder of the type {_PROJECTORS[family]} with outputs of {hidden} columns;"
            " give the mmproj that was published with this model"
        )
    return found


def mmproj_beside(model: Files, family: str, hidden: int) -> Mmproj | None:
    """A repository has one model. A local folder may have several of one size, so there the names must agree too."""
    problem = None
    for location in _candidates(model.location):
        try:
            found = Mmproj(location)
        except CheckpointError as error:  # It may be another model's.
            problem = error
            continue
        if found.serves(family, hidden):
            if location.folder.snapshot or _model_name(found.files) == _model_name(model):
                return found
            problem = CheckpointError(
                f"{found.files.origin} has another general.name than the model; if it is its own, give it as vision="
            )
    if problem is not None:
        raise problem
    return None


def _candidates(model: Location) -> list[Location]:
    """Those in the model's folder and in the one above, where the repositories of split models have theirs."""
    folder, own = model.folder, PurePosixPath(model.parts[0]).parent
    if folder.snapshot:
        files = [(folder, name) for name in folder.files() if PurePosixPath(name).parent in (own, own.parent)]
    else:
        here = (folder.path / own).absolute()
        files = [(Folder(place), path.name) for place in (here, here.parent) for path in sorted(place.glob("*.gguf"))]
    found = [Location(holder, (name,)) for holder, name in files if _FILE.fullmatch(PurePosixPath(name).name)]
    return sorted(found, key=lambda location: _rank(location.parts[0]))


def text_config(model: Files) -> Config:
    """No GGUF says whether an image's tokens see each other. In the Gemma 4 that has experts, they do."""
    sections = model.metadata.value(f"{model.metadata.text('general.architecture')}.rope.dimension_sections")
    values = {"mrope_section": sections[:3] if isinstance(sections, list) else None}
    return Config(values | {"use_bidirectional_attention": "vision"}, model.origin)


def _rank(name: str) -> int:
    return next((place for place, kind in enumerate(_BEST_FIRST) if kind in name.upper()), len(_BEST_FIRST))


def _model_name(files: Files) -> str:
    return re.sub(r"[^a-z\d]", "", str(files.metadata.value("general.name")).lower())
