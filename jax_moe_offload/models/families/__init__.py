"""One module per family, named after its `model_type`, with a function `build(config) -> Decoder`."""

import importlib
import pkgutil

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models.decoder import Decoder

FAMILIES = tuple(module.name for module in pkgutil.iter_modules(__path__))


def build_decoder(config: Config) -> Decoder:
    family = config.choice("model_type", FAMILIES)
    if quantization := config.section("quantization_config"):
        method = quantization.get("quant_method")
        raise config.error(
            "quantization_config", f"absent, as {method} weights are not supported: use unquantised ones"
        )
    return importlib.import_module(f"{__name__}.{family}").build(config)
