"""Finds a checkpoint's files, on disk or on the Hub."""

import dataclasses
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.sizes import format_size

MAX_JSON_BYTES = 64 * 2**20
INDEX = "model.safetensors.index.json"
CHAT_TEMPLATE = "chat_template.jinja"

_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    CHAT_TEMPLATE,
    INDEX,
)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_LFS_POINTER = b"version https://git-lfs"


@dataclasses.dataclass(frozen=True)
class Folder:
    """A checkpoint's folder. With a `hub_id` it is a snapshot in the Hub's cache, which may not have the shards yet."""

    path: Path
    hub_id: str | None = None

    @classmethod
    def find(cls, model: str | os.PathLike[str], revision: str | None = None) -> Self:
        """`revision` is a branch, a tag or a commit on the Hub."""
        if not isinstance(model, str | os.PathLike):
            raise TypeError(f"model={model!r} is not a path or a string; give a checkpoint's folder or its Hub id")
        if revision is not None and not (isinstance(revision, str) and revision):
            raise ValueError(f"revision={revision!r} is not valid; give the name of a branch, a tag or a commit")
        path = Path(model).expanduser()
        if model and path.is_dir():
            if revision is not None:
                raise ValueError(f"revision={revision!r} is for a Hub id, and {path} is a folder; leave it out")
            return cls(path)
        if path.is_file():
            raise CheckpointError(f"model={str(model)!r} is a file; give the folder that holds config.json")
        if isinstance(model, str) and _HUB_ID.fullmatch(model):
            return cls(_download(model, _SMALL_FILES, revision=revision, quiet=True), model)
        raise CheckpointError(f"model={str(model)!r} is neither a folder nor a Hub id; give a path or 'owner/name'")

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def fetch(self, names: Sequence[str]) -> None:
        """Downloads those of the files that a snapshot lacks, from the commit that its other files came from."""
        if self.hub_id is not None and not all(map(self.has, names)):
            _download(self.hub_id, names, revision=self.path.name, quiet=False)

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.path / name
        return parse_object(read_text(path, MAX_JSON_BYTES), str(path))

    def read_optional_json(self, name: str) -> dict[str, Any]:
        return self.read_json(name) if self.has(name) else {}


def check_file(path: Path) -> int:
    """Returns the size of a file, once sure that it is there and is not a placeholder."""
    if not path.is_file():
        raise CheckpointError(f"{path} is missing; give a checkpoint's own folder, or download it again")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise CheckpointError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull` in its folder")
    return path.stat().st_size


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


def damaged(origin: str | Path, reason: str) -> CheckpointError:
    return CheckpointError(f"{origin} is damaged: {reason}; download it again")


def _download(hub_id: str, names: Sequence[str], *, revision: str | None, quiet: bool) -> Path:
    import huggingface_hub.utils  # Slow to import, and a folder does not need it.

    class Bar(huggingface_hub.utils.tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | ({"disable": True} if quiet else {}))

    try:
        return Path(
            huggingface_hub.snapshot_download(hub_id, revision=revision, allow_patterns=list(names), tqdm_class=Bar)
        )
    except Exception as error:  # The Hub's client raises its own errors and those of whichever HTTP library it uses.
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"model={hub_id!r} is not a folder, and fetching it from the Hub failed ({type(error).__name__}: {reason});"
            " check the spelling and the network, and run `hf auth login` if the model is gated"
        ) from error
