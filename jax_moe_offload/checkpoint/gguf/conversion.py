"""What llama.cpp's converter did to each tensor of a Hugging Face checkpoint, and how that is undone."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Container

import numpy as np

from jax_moe_offload.checkpoint.config import Config
from jax_moe_offload.checkpoint.gguf.architectures import inkling
from jax_moe_offload.checkpoint.gguf.names import stored_module
from jax_moe_offload.checkpoint.interleaved import find_interleaved

Change = Callable[[np.ndarray], np.ndarray]

_NAME = re.compile(r"(?:model\.layers\.(\d+)\.)?(.*?)(\.weight|\.bias|)", re.DOTALL)
# llama.cpp stores every draft layer as DeepSeek-V3 does: as one more layer, with these names. The first match counts.
_DRAFT_NAMES = {
    "mtp.layers.0.": "",
    "mtp.pre_fc_norm_embedding.": "enorm.",
    "mtp.pre_fc_norm_hidden.": "hnorm.",
    "mtp.fc.": "eh_proj.",
    **dict.fromkeys(("mtp.norm.", "mtp.0.norm."), "shared_head.norm."),
    "mtp.hyper_connection_mixer.": "hyper_connection_mixer.",
    "mtp.0.": "",
}
# Each is this half of the columns of `eh_proj`.
_DRAFT_HALVES = {
    "mtp.fc_embedding.weight": 0,
    "mtp.fc_hidden.weight": 1,
    "mtp.0.e_proj.weight": 0,
    "mtp.0.h_proj.weight": 1,
}
_QKV = ("attn_q", "attn_k", "attn_v")
_WITH_MAMBA = {"granitemoehybrid": "mamba_n_groups", "nemotron_h": "n_groups"}  # with their keys for its groups
_WITH_DELTA_NETS = ("qwen3_5_moe", "qwen3_next", "qwen4_exp")


@dataclasses.dataclass(frozen=True)
class Stored:
    """A tensor of the file, and the way from it to the one that was asked for.

    Attributes:
        rows: each picks or reorders rows, so it serves floats and packed blocks alike.
        runs: for columns that are out of order in equal runs, which run stands at each place.
        values: undoes arithmetic, on floats.
    """

    name: str
    shape: tuple[int, ...]
    rows: tuple[Change, ...] = ()
    runs: tuple[int, ...] | None = None
    values: Change | None = None

    def rows_in_order(self, array: np.ndarray) -> np.ndarray:
        for change in self.rows:
            array = change(array)
        return array

    def columns_in_order(self, matrix: np.ndarray) -> np.ndarray:
        if not self.runs:
            return matrix
        return matrix.reshape(len(matrix), len(self.runs), -1)[:, np.argsort(self.runs)].reshape(matrix.shape)


class Conversion:
    def __init__(self, config: Config, stored_names: Container[str], family: str | None = None) -> None:
        self._config, self._names = config, stored_names
        self._family = family or config.text("model_type")

    def layer_prefix(self, name: str) -> str | None:
        """Such as `blk.3.`, for `model.layers.3` or any name under it."""
        layer, _, _ = _split(self._as_layer(f"{name}."))
        return None if layer is None else f"blk.{layer}."

    def find(self, name: str, shape: tuple[int, ...]) -> Stored | None:
        """None for a name that the converter does not know."""
        if name in _DRAFT_HALVES and shape and (whole := self.find("mtp.fc.weight", (shape[0], 2 * shape[1]))):
            return dataclasses.replace(whole, values=lambda array: np.hsplit(array, 2)[_DRAFT_HALVES[name]])
        return self._find(self._as_layer(name), shape)

    def _as_layer(self, name: str) -> str:
        for ours, theirs in _DRAFT_NAMES.items():
            if name.startswith(ours):
                return f"model.layers.{self._config.integer('num_hidden_layers')}.{theirs}{name.removeprefix(ours)}"
        return name

    def _find(self, name: str, shape: tuple[int, ...]) -> Stored | None:
        if self._family == "inkling2_loop" and (fields := inkling.find(name, shape)):
            return Stored(**fields)
        prefix, (_, module, suffix) = self.layer_prefix(name), _split(name)
        if (kind := stored_module(self._family, module, prefix is not None)) is None:
            return None
        stored = Stored(f"{prefix or ''}{kind}{suffix}", shape)
        if stored.name not in self._names:
            stored = self._part_of_fused(name, f"{prefix}{{}}{suffix}", kind, shape) or stored
        if kind in _QKV[:2] and self._family in ("granitemoe", "mixtral", *_WITH_MAMBA):
            unpair = functools.partial(_unpair, size=self._config.integer("head_dim"))
            return dataclasses.replace(stored, rows=(*stored.rows, unpair))
        if kind == "ssm_a":
            stored = dataclasses.replace(stored, values=_log_of_negative)
        if kind == "ssm_norm" and self._family in _WITH_MAMBA:
            groups = self._config.integer(_WITH_MAMBA[self._family])
            return dataclasses.replace(stored, shape=(groups, math.prod(shape) // groups))
        return self._in_qwen(stored, kind) if self._family in _WITH_DELTA_NETS else stored

    def halves(self, name: str, shape: tuple[int, ...]) -> tuple[Stored, Stored] | None:
        """For a matrix that the converter splits. Once read, the halves are joined along their last axis but one."""
        prefix = self.layer_prefix(name)
        if name.endswith(".index_qk_proj.weight"):
            key = self._config.integer("indexer_head_dim")
            return (
                Stored(f"{prefix}indexer.q_proj.weight", (shape[0] - key, shape[1])),
                Stored(f"{prefix}indexer.k_proj.weight", (key, shape[1])),
            )
        is_split = (
            self._family in ("deepseek_v2", "deepseek_v3", "glm5_next", "mistral4")
            and f"{prefix}attn_kv_b.weight" not in self._names
        )
        if not (is_split and name.endswith(".kv_b_proj.weight")):
            return None
        keys = "num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"
        heads, rank, key_size, value_size = map(self._config.integer, keys)
        return (
            Stored(f"{prefix}attn_k_b.weight", (heads, rank, key_size), values=lambda array: array.swapaxes(1, 2)),
            Stored(f"{prefix}attn_v_b.weight", (heads, value_size, rank)),
        )

    def experts(self, prefix: str, experts: int, hidden: int, width: int) -> tuple[Stored, Stored, Stored]:
        """Gate, up and down. Their changes make views, never copies. Where there is no gate, up stands for it."""
        down = Stored(f"{prefix}ffn_down_exps.weight", (experts, hidden, width))
        if (fused := f"{prefix}ffn_gate_up_exps.weight") in self._names:
            shape = experts, 2 * width, hidden
            gate = Stored(fused, shape, (lambda array: array[:, :width],))
            return gate, Stored(fused, shape, (lambda array: array[:, width:],)), down
        gate, up = (Stored(f"{prefix}ffn_{part}_exps.weight", (experts, width, hidden)) for part in ("gate", "up"))
        return up if self._family == "nemotron_h" else gate, up, down

    def _part_of_fused(self, name: str, pattern: str, kind: str, shape: tuple[int, ...]) -> Stored | None:
        """`pattern` gives a name in the same layer."""
        if self._family == "qwen3_next" and (interleaved := find_interleaved(self._config, name)):
            both = pattern.format("ssm_ba" if kind in ("ssm_alpha", "ssm_beta") else "ssm_in")
            return Stored(both, (interleaved.length, *shape[1:]), (lambda array: array[interleaved.rows],))
        fused, rows = self._fusion(kind, int(_split(name)[0] or 0))
        if pattern.format(fused) not in self._names:
            return None
        begin = sum(list(rows.values())[: list(rows).index(kind)])
        return Stored(
            pattern.format(fused), (sum(rows.values()), *shape[1:]), (lambda array: array[begin:][: rows[kind]],)
        )

    def _fusion(self, kind: str, layer: int) -> tuple[str | None, dict[str, int]]:
        """The tensor that the converter may have merged this one into, and the rows of each of its parts."""
        integer = self._config.integer
        if kind in _QKV and self._family != "gemma4":
            return "attn_qkv", dict(zip(_QKV, self._qkv_rows(layer), strict=True))
        if kind in ("attn_qkv", "attn_gate") and self._family in _WITH_DELTA_NETS:
            keys = integer("linear_num_key_heads") * integer("linear_key_head_dim")
            values = integer("linear_num_value_heads") * integer("linear_value_head_dim")
            return "attn_qkv_gate", {"attn_qkv": 2 * keys + values, "attn_gate": values}
        if kind in ("ssm_beta", "ssm_alpha"):
            return "ssm_beta_alpha", dict.fromkeys(("ssm_beta", "ssm_alpha"), integer("linear_num_value_heads"))
        if match := re.fullmatch("(hc_attn|hc_ffn)_(down|inject)", kind):
            rows = {f"{match[1]}_down": integer("hc_lowrank"), f"{match[1]}_inject": integer("hc_count")}
            return f"{match[1]}_down_inject", rows
        return None, {}

    def _qkv_rows(self, layer: int) -> tuple[int, int, int]:
        """MiMo's layers with a window have more KV heads."""
        config = self._config
        heads, kv_heads, size = map(config.integer, ("num_attention_heads", "num_key_value_heads", "head_dim"))
        if config.integers("hybrid_layer_pattern")[layer : layer + 1] == [1]:
            kv_heads = config.integer("swa_num_key_value_heads")
        with_gates = 2 if self._family in _WITH_DELTA_NETS else 1
        return with_gates * heads * size, kv_heads * size, kv_heads * config.integer("v_head_dim", size)

    def _in_qwen(self, stored: Stored, kind: str) -> Stored:
        """The converter adds 1 to every norm but the delta net's.

        From Qwen3.5 on, it also reorders value heads: each key head's first, then each one's second, and so on.
        """
        keys = "linear_num_key_heads", "linear_num_value_heads", "linear_value_head_dim"
        key_heads, heads, size = map(self._config.integer, keys)
        if "norm" in kind and kind != "ssm_norm":
            return dataclasses.replace(stored, values=lambda array: array - 1)
        if self._family == "qwen3_next":
            return stored
        by_head = kind in ("ssm_a", "ssm_alpha", "ssm_beta", "ssm_dt.bias")
        if by_head or kind in ("attn_qkv", "attn_gate", "ssm_conv1d"):
            regroup = functools.partial(_regroup, key_heads=key_heads, heads=heads, size=1 if by_head else size)
            return dataclasses.replace(stored, rows=(*stored.rows, regroup))
        if kind == "ssm_out" and 1 < key_heads < heads:
            return dataclasses.replace(stored, runs=tuple(np.arange(heads).reshape(key_heads, -1).T.ravel().tolist()))
        return stored


def _split(name: str) -> tuple[str | None, str, str]:
    """The layer's index, the module and the suffix."""
    match = _NAME.fullmatch(name)
    assert match, "the pattern matches any name"
    return match[1], match[2], match[3]


def _unpair(array: np.ndarray, size: int) -> np.ndarray:
    """llama.cpp's RoPE turns neighbouring rows of a head, where transformers' turns its two halves."""
    return array.reshape(len(array) // size, size // 2, 2, -1).swapaxes(1, 2).reshape(array.shape)


def _regroup(array: np.ndarray, key_heads: int, heads: int, size: int) -> np.ndarray:
    """The last rows are the value heads. Any before them are queries and keys, which the converter leaves alone."""
    others, values = np.split(array, [len(array) - heads * size])
    regrouped = values.reshape(heads // key_heads, key_heads, -1).swapaxes(0, 1).reshape(values.shape)
    return np.concatenate([others, regrouped])


def _log_of_negative(array: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):  # A decay that rounded to 0 comes back as 0 from -inf.
        return np.log(-array)
