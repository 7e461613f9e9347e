"""Finds a checkpoint's files, on disk or on the Hub."""

import dataclasses
import json
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from jax_moe_offload.checkpoint.hub import Snapshot
from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.sizes import format_size

MAX_JSON_BYTES = 64 * 2**20
CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
QUANTIZATION_CONFIG = "hf_quant_config.json"
ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TIKTOKEN_MODEL = "tiktoken.model"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
INDEX = "model.safetensors.index.json"
CHAT_TEMPLATE = "chat_template.jinja"
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")

_DEFINING_FILES = CONFIG, QUANTIZATION_CONFIG, ADAPTER_CONFIG  # They say what the weights are.
_SMALL_FILES = (
    *_DEFINING_FILES,
    GENERATION_CONFIG,
    "tokenizer.json",
    TIKTOKEN_MODEL,
    TOKENIZER_CONFIG,
    CHAT_TEMPLATE,
    INDEX,
)
_OTHER_FORMATS = {
    ".gguf": "to run a GGUF, give its path, or its tag as in 'owner/name:Q4_K_M'",
    "adapter_model.safetensors": "this is an adapter, so give it as adapter=, with the model that it was trained on",
    "/" + CONFIG: "give the subfolder that has the model",
}
_FILES_SHOWN = 8
_LFS_POINTER = b"version https://git-lfs"


@dataclasses.dataclass(frozen=True)
class Folder:
    """A checkpoint's folder. That of a `snapshot` is in the Hub's cache, and may not have its files yet."""

    path: Path
    snapshot: Snapshot | None = None

    @classmethod
    def find(cls, model: str | os.PathLike[str], revision: str | None = None) -> Self:
        """`revision` is a branch, a tag or a commit on the Hub."""
        if not isinstance(model, str | os.PathLike):
            raise TypeError(f"model={model!r} is not a path or a string; give a checkpoint's folder or its Hub id")
        if revision is not None and not (isinstance(revision, str) and revision):
            raise ValueError(f"revision={revision!r} is not valid; give the name of a branch, a tag or a commit")
        path = expanded(model)
        if model and path.is_dir():
            if revision is not None:
                raise ValueError(f"revision={revision!r} is for a Hub id, and {path} is a folder; leave it out")
            return cls(path)
        if path.is_file():
            advice = "give the folder that holds config.json, or a .gguf file"
            raise CheckpointError(f"model={str(model)!r} is a file; {advice}")
        if isinstance(model, str) and HUB_ID.fullmatch(model):
            snapshot = Snapshot.find(model, revision)
            return cls(snapshot.path, snapshot)
        raise CheckpointError(f"model={str(model)!r} is neither a folder nor a Hub id; give a path or 'owner/name'")

    @property
    def name(self) -> str:
        """What an error calls it."""
        return self.snapshot.hub_id if self.snapshot else str(self.path)

    @property
    def online(self) -> Snapshot | None:
        """The snapshot, if files can be fetched into it."""
        return self.snapshot if self.snapshot and not self.snapshot.failure else None

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def files(self) -> list[str]:
        """Those on the Hub if it is in reach, and otherwise those here. A local folder's are at most one level down."""
        if self.online:
            return list(self.online.sizes)
        paths = self.path.rglob("*") if self.snapshot else [*self.path.glob("*"), *self.path.glob("*/*")]
        return [path.relative_to(self.path).as_posix() for path in paths if os.path.isfile(path)]

    def fetch(self, names: Sequence[str], *, quiet: bool = False) -> None:
        """Downloads those of the files that a snapshot lacks, from the commit that its other files came from."""
        if self.online:
            self.online.download(names, quiet=quiet)

    def fetch_small_files(self) -> None:
        """Those beside safetensors. Without the Hub, a download that left some out still opens if it is safe to."""
        self.fetch(_SMALL_FILES, quiet=True)
        if self.snapshot and self.snapshot.failure and (absent := self.snapshot.undownloaded(_SMALL_FILES)):
            if defining := [name for name in absent if name in _DEFINING_FILES]:
                raise self.lacks(defining[0], "download it")
            warnings.warn(
                f"the Hub is out of reach and the cache lacks {', '.join(absent)} of {self.name}, so its tokens, stops"
                " or chat template may differ; load it once with the network",
                RuntimeWarning,
                stacklevel=3,
            )

    def lacks(self, name: str, advice: str) -> CheckpointError:
        """The error for a file that is not there. It says what is, and `advice` unless those files suggest better."""
        if self.snapshot and self.snapshot.failure:
            return CheckpointError(f"{name} is not in the cache, and {self.snapshot.failure}")
        files = self.files()
        if not self.snapshot:
            files = [file for file in files if "/" not in file or file.endswith((f"/{CONFIG}", ".gguf"))]
        files = sorted(file for file in files if not file.startswith("."))
        for ending, better in _OTHER_FORMATS.items():
            if telltales := [file for file in files if file.endswith(ending)]:
                files, advice = list(dict.fromkeys(telltales + files)), better
                break
        rest = f" and {len(files) - _FILES_SHOWN} more" if len(files) > _FILES_SHOWN else ""
        held = ", ".join(files[:_FILES_SHOWN]) or "no files"
        return CheckpointError(f"{name} is missing from {self.name}, which holds {held}{rest}; {advice}")

    def read_text(self, name: str) -> str:
        return read_text(self.path / name, MAX_JSON_BYTES)

    def read_json(self, name: str) -> dict[str, Any]:
        return parse_object(self.read_text(name), str(self.path / name))

    def read_optional_json(self, name: str) -> dict[str, Any]:
        return self.read_json(name) if self.has(name) else {}

    def hold(self, names: Sequence[str]) -> "HeldFolder":
        """Reads those of the files that are there."""
        return HeldFolder(self.path, texts={name: self.read_text(name) for name in names if self.has(name)})


@dataclasses.dataclass(frozen=True)
class HeldFolder(Folder):
    """Small files in memory, which outlast a move or an edit of the folder. `path` only names them in errors."""

    texts: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)

    def has(self, name: str) -> bool:
        return name in self.texts

    def read_text(self, name: str) -> str:
        return self.texts[name]


def expanded(path: str | os.PathLike[str]) -> Path:
    """With `~` replaced. `Path.expanduser` would raise for an unknown user, where this leaves a path that is absent."""
    return Path(os.path.expanduser(path))


def check_file(path: Path) -> int:
    """Returns the size of a file, once sure that it is there and is not a placeholder."""
    if not path.is_file():
        raise CheckpointError(f"{path} is missing; give a checkpoint's own folder, or download it again")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise CheckpointError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull` in its folder")
    return path.stat().st_size


def file_version(path: Path) -> tuple[int, ...] | None:
    """It differs once the file is written, replaced or removed. A copy can keep the mtime, but not the ctime."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def read_text(path: Path, limit: int) -> str:
    if (size := check_file(path)) > limit:
        raise damaged(path, f"it has {format_size(size)}, and the limit is {format_size(limit)}")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise damaged(path, "it is not UTF-8 text") from error


def parse_object(text: str | bytes, origin: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(origin, f"it is not JSON ({error})") from error
    if not isinstance(value, dict):
        raise damaged(origin, "it is not a JSON object")
    return value


def changed(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} changed after the checkpoint was opened; load again once it has been written")


def damaged(origin: str | Path, reason: str) -> CheckpointError:
    return CheckpointError(f"{origin} is damaged: {reason}; download it again")
