"""Writers of quantised checkpoints. A packer maps a matrix's name and values to its tensors and what they stand for.

compressed-tensors writes and decodes its own. The others draw every code at random, so that all codes occur.
"""

import numpy as np
import safetensors.torch
import torch

from support.checkpoints import PLAIN, update_json

WEIGHTS = "model.safetensors"
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def rewrite(folder, change):
    tensors = safetensors.torch.load_file(folder / WEIGHTS)
    safetensors.torch.save_file(change({name: tensor.clone() for name, tensor in tensors.items()}), folder / "new")
    (folder / "new").replace(folder / WEIGHTS)


def write_packed(model, folder, pack, settings, **saving):
    """`pack(name, tensor)` returns what is stored and what that stands for. Returns a model of the latter."""
    model.save_pretrained(folder, **saving)
    stored = {}

    def decoded(tensors):
        for name, tensor in tensors.items():
            packed, tensors[name] = pack(name, tensor)
            stored.update(packed)
        return tensors

    rewrite(folder, decoded)
    reference = type(model).from_pretrained(folder, **PLAIN)
    rewrite(folder, lambda _: stored)
    update_json(folder / "config.json", quantization_config=settings)
    return reference


def split_in_two(folder):
    """Alternate tensors go to each shard, which parts codes from their scales. Returns the shards' names."""
    tensors, shards = safetensors.torch.load_file(folder / WEIGHTS), ["one.safetensors", "two.safetensors"]
    weight_map = {name: shards[index % 2] for index, name in enumerate(sorted(tensors))}
    for shard in shards:
        safetensors.torch.save_file(
            {name: tensors[name] for name in tensors if weight_map[name] == shard}, folder / shard
        )
    update_json(folder / f"{WEIGHTS}.index.json", weight_map=weight_map)
    (folder / WEIGHTS).unlink()
    return shards


def plain(name, tensor):
    return {name: tensor}, tensor


def by_name(packers):
    """A matrix gets the first packer whose key is in its name."""

    def pack(name, tensor):
        packer = next((packer for key, packer in packers.items() if key in name and tensor.ndim == 2), plain)
        return packer(name, tensor)

    return pack


def modelopt_nvfp4(name, tensor):
    rows, columns = tensor.shape
    codes = torch.randint(16, tensor.shape)
    scales = (100 + 300 * torch.rand(rows, columns // 16)).to(torch.float8_e4m3fn)
    factor = tensor.std() / (600 + 300 * torch.rand(()))
    stored = {
        name: (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(),
        f"{name}_scale": scales,
        f"{name}_scale_2": factor,
        name.replace(".weight", ".input_scale"): torch.tensor(0.3),
    }
    return stored, torch.tensor(E2M1)[codes] * (scales.float() * factor).repeat_interleave(16, dim=1)


def fp8(*, by_row=False, suffix="_scale"):
    def pack(name, tensor):
        scales = (tensor.abs().amax(dim=1) if by_row else tensor.abs().max()) / 448
        codes = (tensor / scales.reshape(-1, 1)).to(torch.float8_e4m3fn)
        return {name: codes, name + suffix: scales}, codes.float() * scales.reshape(-1, 1)

    return pack


def gpt_oss_mxfp4():
    generator = torch.Generator().manual_seed(0)

    def pack(name, tensor):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return {name: tensor}, tensor
        experts, inputs, outputs = tensor.shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=generator)
        scales = torch.randint(121, 125, codes.shape[:-1], generator=generator)
        values = torch.tensor(E2M1)[codes] * 2.0 ** (scales[..., None] - 127)
        blocks = codes[..., 0::2] + 16 * codes[..., 1::2]
        packed = {f"{name}_blocks": blocks.byte(), f"{name}_scales": scales.byte()}
        return packed, values.flatten(2).transpose(1, 2).contiguous()

    return pack


def awq(group):
    def pack(name, tensor):
        codes, zeros, scales, decoded = _random_groups(tensor, 4, group, symmetric=False)
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        tensors = {"qweight": _words(codes, 4, order), "qzeros": _words(zeros, 4, order), "scales": scales}
        return {name.replace(".weight", f".{key}"): value for key, value in tensors.items()}, decoded

    return pack


def gptq(bits, group, *, symmetric, version=1, borrows=False):
    """Version 1 takes 1 from each zero point. If that `borrows`, it is one subtraction from each packed word."""

    def pack(name, tensor):
        columns, order = tensor.shape[1], range(32 // bits)
        codes, zeros, scales, decoded = _random_groups(tensor, bits, group or columns, symmetric)
        zero_words = _words((zeros - 1) % 2**bits if version == 1 else zeros, bits, order)
        if version == 1 and borrows:
            zero_words = _words(zeros, bits, order) - _words(torch.ones_like(zeros), bits, order)
        tensors = {
            "qweight": _words(codes.T, bits, order).T.contiguous(),
            "qzeros": zero_words,
            "scales": scales,
            "g_idx": (torch.arange(columns) // (group or columns)).int(),
        }
        return {name.replace(".weight", f".{key}"): value for key, value in tensors.items()}, decoded

    return pack


def _random_groups(tensor, bits, group, symmetric):
    """Codes, zero points and scales in `[in, out]` order, and the matrix that they stand for."""
    rows, columns = tensor.shape
    groups = torch.arange(columns) // group
    shape = int(groups[-1]) + 1, rows
    codes = torch.randint(2**bits, (columns, rows))
    zeros = torch.full(shape, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, shape)
    scales = (tensor.std() * (1 + 2 * torch.rand(shape)) / 2**bits).half()
    return codes, zeros, scales, ((codes - zeros[groups]) * scales[groups].float()).T.contiguous()


def _words(fields, bits, order):
    """Along the last axis. The field at `order[place]` of each run goes to that place of its word, from the lowest."""
    runs = fields.numpy().reshape(len(fields), -1, len(order))
    words = sum(runs[..., field] << (bits * place) for place, field in enumerate(order))
    return torch.from_numpy(np.ascontiguousarray(words, np.uint32).view(np.int32))


def compressed_tensors(layout, dtype=torch.bfloat16, **weights):
    """Returns a packer, and the settings that the package saves for it."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import BaseCompressor

    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=weights, format=layout)
    config = quantization.QuantizationConfig(
        config_groups={"group_0": scheme}, format=layout, ignore=["lm_head"], quantization_status="compressed"
    )
    compressor = BaseCompressor.get_value_from_registry(layout)

    def pack(name, tensor):
        linear = torch.nn.Linear(*reversed(tensor.shape), bias=False, dtype=dtype)
        quantization.initialize_module_for_quantization(linear, scheme, force_zero_point=False)
        state = linear.state_dict() | {"weight": tensor.to(dtype)}
        largest = {"int": 2 ** (weights["num_bits"] - 1), "float": 6 if weights["num_bits"] == 4 else 448}
        scales = tensor.std() * (1 + torch.rand(state["weight_scale"].shape)) / largest[weights["type"]]
        if "weight_global_scale" in state:
            state["weight_global_scale"] = 400 / scales.max().reshape(1)
            scales = (scales * state["weight_global_scale"]).to(torch.float8_e4m3fn)
        state["weight_scale"] = scales.to(dtype)
        if "weight_zero_point" in state:
            half = largest["int"]
            state["weight_zero_point"] = torch.randint(-half, half, scales.shape, dtype=torch.int8)
        stored = compressor.compress(state, scheme)
        scales = stored["weight_scale"]  # The package decodes in the dtype of its scales.
        decoded = compressor.decompress(
            stored | {"weight_scale": scales.float()} if scales.itemsize > 1 else stored, scheme
        )
        return {name.removesuffix("weight") + key: value for key, value in stored.items()}, decoded["weight"].float()

    return pack, config.model_dump(mode="json")
