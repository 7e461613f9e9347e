"""Models that `plan` and `bench` know by name, with their published sizes and types but no weights."""

from pathlib import Path
from typing import Any, NamedTuple

from jax_moe_offload.checkpoint.folder import MAX_JSON_BYTES, parse_object, read_text
from jax_moe_offload.stand_ins.configs import CONFIGS
from jax_moe_offload.stand_ins.mixture import Mixture, MixtureFormats
from jax_moe_offload.stand_ins.published import MIXTURES

__all__ = ["CONFIGS", "NAMES", "Mixture", "MixtureFormats", "StandIn", "find_stand_in"]

NAMES = (*CONFIGS, *MIXTURES)
_NO_DRAFT_LAYER = {"mtp_num_hidden_layers": 0, "num_nextn_predict_layers": 0}  # No mixture lists a draft layer's types.


class StandIn(NamedTuple):
    config: dict[str, Any]
    mixture: Mixture | None = None  # if it stands for a GGUF


def find_stand_in(model: str) -> StandIn | None:
    """For one of `NAMES`, in any case, or a config in a JSON file on its own. None for a model with weights."""
    path = Path(model).expanduser()
    if path.suffix.lower() == ".json":
        return StandIn(parse_object(read_text(path, MAX_JSON_BYTES), str(path)))
    name, tagged, _ = model.lower().partition(":")
    if name not in CONFIGS or _has_weights(Path(model.partition(":")[0])):
        return None
    mixture = next((mixture for known, mixture in MIXTURES.items() if known.lower() == model.lower()), None)
    if tagged and mixture is None:
        raise ValueError(f"{model} is not a built-in mixture of types; give {name}, or one of {', '.join(MIXTURES)}")
    return StandIn(CONFIGS[name] | (_NO_DRAFT_LAYER if mixture else {}), mixture)


def _has_weights(folder: Path) -> bool:
    """A download is often named after its model, and may be packed otherwise than the stand-in."""
    return any(any(folder.glob(pattern)) for pattern in ("*.safetensors", "*.gguf", "*/*.gguf"))
