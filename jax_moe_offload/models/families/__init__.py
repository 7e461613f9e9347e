"""One module per family, named after its `model_type`, with its `DEFAULTS` and `build(config) -> Decoder`."""

import importlib
import pkgutil

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models.decoder import Decoder

FAMILIES = tuple(module.name for module in pkgutil.iter_modules(__path__))
_ALIASES = {"qwen3_5_moe_text": "qwen3_5_moe"}


def build_decoder(config: Config) -> Decoder:
    model_type = config.choice("model_type", (*FAMILIES, *_ALIASES))
    family = _ALIASES.get(model_type, model_type)
    if quantization := config.section("quantization_config"):
        method = quantization.get("quant_method")
        raise config.error(
            "quantization_config", f"absent, as {method} weights are not supported: use unquantised ones"
        )
    module = importlib.import_module(f"{__name__}.{family}")
    return module.build(config.with_defaults(module.DEFAULTS))
