"""Reads each method's `quantization_config`, and refuses by name what cannot run."""

import collections
import re
from collections.abc import Callable, Sequence

from jax_moe_offload.checkpoint.config import Config
from jax_moe_offload.checkpoint.schemes import (
    Matcher,
    Quantization,
    Scheme,
    is_embedding,
    is_layer_linear,
    is_linear,
    names_or_expressions,
    paths,
    substrings,
)
from jax_moe_offload.store.formats import FLOATS, GROUPS

FP8_BLOCK, NVFP4_GROUP, MXFP4_GROUP = 128, 16, 32

MXFP8 = Scheme("fp8_groups", 32, "bfloat16")  # Its scales are powers of two.
_FP8_ROWS = Scheme("fp8_groups", scale_dtype="float32")
_FP8_EXPERTS = {"fp8": None, "fp4": Scheme("mxfp4")}  # None: as the dense matrices are
# DeepSeek-V4 keeps these in floats, and its config does not say so.
_BESIDE_FP8 = ["compressor.kv_proj", "compressor.gate_proj", "indexer.kv_proj", "indexer.gate_proj", "weights_proj"]
_MODELOPT = {
    "NVFP4": Scheme("nvfp4"),
    "W4A16_NVFP4": Scheme("nvfp4"),
    "FP8": _FP8_ROWS,
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8_ROWS,
}
_BYTE_FORMATS = ("int-quantized", "float-quantized", "naive-quantized")  # of compressed-tensors: a byte for a weight
_WORD_FORMATS = ("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized")

_Rules = list[tuple[Matcher, Scheme | None]]


def declared_formats(config: Config) -> Quantization | None:
    """The formats that a config promises, or None if it is not quantised."""
    settings = config.quantization()
    if not settings.names():
        return None
    method = settings.text("quant_method") or ("modelopt" if "quant_algo" in settings else None)
    if method is None or method not in _METHODS:
        found = method or "other methods'"
        raise settings.error(
            "quant_method",
            f"one of {', '.join(_METHODS)}, as {found:.40} weights are not supported:"
            ' load the unquantised checkpoint, with quantize="int8" or "int4" to make it smaller',
        )
    dtype = config.text("dtype")
    if "expert_dtype" in config:  # where DeepSeek-V4 has it
        settings = settings.with_defaults({"expert_dtype": config.value("expert_dtype")})
    return _METHODS[method](settings, dtype if dtype in FLOATS else "bfloat16")


def _fp8(settings: Config, dtype: str) -> Quantization:
    settings.choice("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
    experts = _FP8_EXPERTS[settings.choice("expert_dtype", tuple(_FP8_EXPERTS), "fp8")]
    if "moe_quant_algo" in settings:  # ModelOpt has quantised the experts again.
        experts = _MODELOPT[settings.choice("moe_quant_algo", tuple(_MODELOPT))]
    if "weight_block_size" in settings:
        _check_blocks(settings, "weight_block_size")
    by_tensor = "weight_block_size" in settings.names() and "weight_block_size" not in settings
    plain = paths(settings.texts("modules_to_not_convert") + settings.texts("ignored_layers") + _BESIDE_FP8)
    rules: _Rules = [(plain, None), *[(paths(["experts"]), experts)] * (experts is not None)]
    return Quantization("fp8", [*rules, (is_layer_linear, _FP8_ROWS if by_tensor else Scheme("fp8"))])


def _mxfp4(settings: Config, dtype: str) -> Quantization:
    return Quantization("mxfp4", [(paths(["experts"]), Scheme("mxfp4"))])


def _modelopt(settings: Config, dtype: str) -> Quantization:
    def scheme(layer: Config) -> Scheme:
        found = _MODELOPT[layer.choice("quant_algo", tuple(_MODELOPT))]
        if found.packing == "nvfp4" and layer.integer("group_size", NVFP4_GROUP) != NVFP4_GROUP:
            raise layer.error("group_size", f"{NVFP4_GROUP} for NVFP4")
        return found

    rules: _Rules = [(paths(settings.texts("exclude_modules") + settings.texts("ignore")), None)]
    if settings.text("quant_algo") != "MIXED_PRECISION":
        return Quantization("modelopt", [*rules, (is_linear, scheme(settings))])
    layers, modules = settings.part("quantized_layers"), collections.defaultdict(list)
    for module in layers.names():
        modules[scheme(layers.part(module))].append(module)
    return Quantization("modelopt", rules + [(paths(names), found) for found, names in modules.items()])


def _inkling(settings: Config, dtype: str) -> Quantization:
    """Inkling's `hf_quant_config.json` lists tensors in groups. Only experts are quantised."""
    groups, rules = settings.value("parameter_groups") or [], _Rules()
    if not (isinstance(groups, list) and all(isinstance(group, dict) for group in groups)):
        raise settings.error("parameter_groups", "a list of objects")
    schemes = {"cast": None, "nvfp4_nearest": Scheme("nvfp4"), "mxfp8_nearest": MXFP8}
    for group in (settings.with_values(group) for group in groups):
        if scheme := schemes[group.choice("weight_transform", tuple(schemes), "cast")]:
            experts = (name.removeprefix("model.llm.").rpartition(".")[0] for name in group.texts("tensors"))
            rules.append((paths([name for name in experts if name.endswith(".experts")]), scheme))
    return Quantization("inkling2", rules)


def _awq(settings: Config, dtype: str) -> Quantization:
    _bits(settings, "bits", (4,), 4)
    for key in ("version", "format", "checkpoint_format"):
        if (settings.text(key) or "gemm").lower() != "gemm":
            raise settings.error(key, "gemm, as AWQ's other layouts are not supported")
    if not settings.flag("zero_point", True):
        raise settings.error("zero_point", "true, as AWQ without zero points is not supported")
    scheme = Scheme("awq4", _group(settings, 128), "float16", zeros=True)
    plain = substrings(settings.texts("modules_to_not_convert"))
    return Quantization("awq", [(plain, None), (is_layer_linear, scheme)])


def _gptq(settings: Config, dtype: str) -> Quantization:
    key = "checkpoint_format" if "checkpoint_format" in settings else "format"
    version = settings.choice(key, ("gptq", "gptq_v2"), "gptq")
    settings.choice("pack_dtype", ("int32",), "int32")
    if settings.flag("is_marlin_format"):
        raise settings.error("is_marlin_format", "false, as Marlin's layout is not supported")
    scheme = _gptq_scheme(settings)

    rules: _Rules = [(paths(settings.texts("modules_to_not_convert")), None), (lambda name: not is_linear(name), None)]
    if not settings.flag("lm_head"):
        rules.append((paths(["lm_head"]), None))
    overrides = settings.part("dynamic")
    common = {key: settings.value(key) for key in settings.names() if key in settings}
    for pattern in overrides.names():
        matches = _expressions(settings, "dynamic", ["re:" + pattern.removeprefix("-:").removeprefix("+:")])
        override = overrides.part(pattern).with_defaults(common)
        rules.append((matches, None if pattern.startswith("-:") else _gptq_scheme(override)))
    listed = settings.texts("modules_in_block_to_quantize", nested=True)
    rules.append((paths([*listed, "lm_head"]) if listed else is_linear, scheme))
    return Quantization("gptq", rules, zero_offset=1 if version == "gptq" else 0, zeros_carry=_is_gptqmodel(settings))


def _is_gptqmodel(settings: Config) -> bool:
    """GPTQModel subtracts 1 from a whole word's zero points at once, so one of 0 borrows from its neighbour."""
    meta = settings.value("meta")
    return isinstance(meta, dict) and "gptqmodel" in str(meta.get("quantizer")).lower()


def _gptq_scheme(settings: Config) -> Scheme:
    group = _group(settings, 128)
    if settings.flag("desc_act") and group and not settings.flag("static_groups"):
        raise settings.error("desc_act", "false, as groups of scattered columns are not supported")
    return Scheme(f"gptq{_bits(settings, 'bits', (4, 8))}", group, "float16", zeros=not settings.flag("sym", True))


def _compressed_tensors(settings: Config, dtype: str) -> Quantization:
    sparsity = settings.part("sparsity_config")
    if sparsity.text("format") not in (None, "dense"):
        raise sparsity.error("format", "dense, as sparse storage is not supported")
    for key in ("transform_config", "moe_sparsity_config"):
        if settings.section(key):
            raise settings.error(key, "empty, as checkpoints that need it are not supported")

    by_name: _Rules = [(_expressions(settings, "ignore", settings.texts("ignore")), None)]
    by_class: _Rules = []
    groups = settings.part("config_groups")
    for group in map(groups.part, groups.names()):
        if "weights" not in group:
            continue
        layout = (group if "format" in group else settings).choice("format", _BYTE_FORMATS + _WORD_FORMATS)
        scheme, targets = _compressed_scheme(group.part("weights"), layout, dtype), group.texts("targets")
        by_name.append((_expressions(group, "targets", targets), scheme))
        classes = {"Linear": is_linear, "Embedding": is_embedding}
        by_class += [(matches, scheme) for name, matches in classes.items() if name in targets]
    return Quantization("compressed-tensors", by_name + by_class)


def _compressed_scheme(weights: Config, layout: str, dtype: str) -> Scheme:
    kind, bits = weights.choice("type", ("int", "float"), "int"), _bits(weights, "num_bits", (4, 8), 8)
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "tensor_group", "block"), "group")
    zeros = not weights.flag("symmetric", True)
    if zeros and layout != "pack-quantized":
        raise weights.error("symmetric", f"true, as {layout} weights with zero points are not supported")
    if weights.value("actorder") not in (None, False, "weight", "static"):
        raise weights.error("actorder", "weight or null, as groups of scattered columns are not supported")
    if strategy == "block":
        if (kind, bits) != ("float", 8):
            raise weights.error("strategy", "tensor, channel or group, as only FP8 is supported in blocks")
        _check_blocks(weights, "block_structure")
        return Scheme("fp8")

    group = _group(weights, -1)
    if (kind, bits) == ("float", 4):
        if group not in (NVFP4_GROUP, MXFP4_GROUP):
            raise weights.error("group_size", f"{NVFP4_GROUP} for NVFP4 or {MXFP4_GROUP} for MXFP4")
        return Scheme("nvfp4" if group == NVFP4_GROUP else "mxfp4")
    if strategy == "tensor_group":
        raise weights.error("strategy", "tensor, channel or group, as only NVFP4 is supported with a global scale")
    dtype = weights.choice("scale_dtype", tuple(f"torch.{name}" for name in FLOATS), f"torch.{dtype}")
    packing = "fp8_groups" if kind == "float" else f"uint{bits}" if layout == "pack-quantized" else "int8_groups"
    return Scheme(packing, group, dtype.removeprefix("torch."), zeros)


def _bits(settings: Config, key: str, supported: tuple[int, ...], default: int | None = None) -> int:
    bits = settings.integer(key, default)
    if bits not in supported:
        raise settings.error(key, f"{' or '.join(map(str, supported))}, as {bits}-bit weights are not supported")
    return bits


def _group(settings: Config, default: int) -> int:
    """0 for a whole row, which configs call -1."""
    group = settings.integer("group_size", default, least=-1)
    if group != -1 and (group < GROUPS[0] or group.bit_count() != 1):
        raise settings.error("group_size", f"a power of two from {GROUPS[0]}, or -1 for whole rows")
    return max(group, 0)


def _check_blocks(settings: Config, key: str) -> None:
    if settings.integers(key) != [FP8_BLOCK, FP8_BLOCK]:
        raise settings.error(key, f"{[FP8_BLOCK, FP8_BLOCK]}, as other blocks are not supported")


def _expressions(settings: Config, key: str, patterns: Sequence[str]) -> Matcher:
    try:
        return names_or_expressions(patterns)
    except (re.error, RecursionError, OverflowError) as error:
        raise settings.error(key, f"made of valid regular expressions ({error})") from error


# Each takes the settings and the model's dtype, in which some methods keep their scales.
_METHODS: dict[str, Callable[[Config, str], Quantization]] = {
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "inkling2": _inkling,
    "awq": _awq,
    "gptq": _gptq,
}
