"""Which GGUF a path, a folder or `owner/name:TAG` means."""

import dataclasses
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from jax_moe_offload.checkpoint.folder import CONFIG, HUB_ID, Folder, expanded
from jax_moe_offload.checkpoint.gguf.header import is_gguf
from jax_moe_offload.checkpoint.hub import Snapshot
from jax_moe_offload.errors import CheckpointError

_ENDING = re.compile(r"(?:-(\d{5})-of-(\d{5}))?\.gguf$", re.IGNORECASE)
_TAG = re.compile(r"(?<![A-Z\d])(?:UD-)?(?:[IT]?Q\d|BF16|FP?16|FP?32|MXFP4|NVFP4)(?:_[A-Z\d]+)*(?![A-Z\d])")
# A vision tower, a draft for speculative decoding, or a hidden file.
_NO_MODEL = re.compile(r"mmproj|^(?:mtp|eagle3|dflash|dspark)[-_.]|^\.", re.IGNORECASE)
# Elsewhere in a path, such a word may also name a whole model that has its draft inside.
_MAYBE_DRAFT = re.compile(r"(?<![a-z\d])(?:mtp|eagle3?|dflash|dspark|drafts?)(?![a-z\d])", re.IGNORECASE)
_MADE_WITHOUT_IMATRIX = None, "BF16", "F16", "FP16", "F32", "FP32"
_SHOWN = 40


@dataclasses.dataclass(frozen=True)
class Location:
    """A model's files in `folder`, in order."""

    folder: Folder
    parts: tuple[str, ...]

    def on_hub(self, part: str) -> Snapshot | None:
        """The snapshot, if the file is still only on the Hub."""
        snapshot = self.folder.online
        return snapshot if snapshot and part in snapshot.sizes and not self.folder.has(part) else None

    def origin(self, part: str) -> str:
        """What an error calls the file."""
        return f"{self.folder.name}/{part}" if self.on_hub(part) else str(self.folder.path / part)


def locate(model: str | os.PathLike[str], revision: str | None) -> Location | Folder:
    """A GGUF, or else the folder of a checkpoint of another kind."""
    if isinstance(model, str | os.PathLike) and _names_gguf(text := os.fspath(model)):
        path = expanded(model)
        if path.is_file():
            if revision is not None:
                raise ValueError(f"revision={revision!r} is for a Hub id, and {path} is a file; leave it out")
            return Location(Folder(path.parent), _parts(path.name))
        if not path.is_dir() and ":" not in text and not _may_be_repository(model):
            raise CheckpointError(f"model={text!r} is missing; give the path of a GGUF, or 'owner/name:TAG'")
    model, tag = _split_tag(model)
    folder = Folder.find(model, revision)
    files = folder.files()
    candidates = _candidates(files)
    if tag is None and (_has_safetensors(files) or not candidates):
        return folder
    if folder.snapshot and folder.snapshot.failure and tag and not _matching(candidates, tag):
        raise folder.lacks(f"the GGUF with the tag {tag!r}", "download it")
    return Location(folder, _parts(_choose(candidates, tag, folder.name)))


def _split_tag(model: str | os.PathLike[str]) -> tuple[str | os.PathLike[str], str | None]:
    """A colon starts a tag only after a Hub id or a path that exists. A URL stays whole, for its error to name."""
    if isinstance(model, str) and not os.path.exists(expanded(model)):
        holder, _, tag = model.rpartition(":")
        if holder and (HUB_ID.fullmatch(holder) or os.path.exists(expanded(holder))):
            return holder, tag
    return model, None


def _names_gguf(model: str) -> bool:
    return bool(_ENDING.search(model)) or is_gguf(expanded(model))


def _may_be_repository(model: str | os.PathLike[str]) -> bool:
    """Some repositories are named like a file. A typing error in `models/x.gguf` should not go to the Hub."""
    return isinstance(model, str) and bool(HUB_ID.fullmatch(model)) and not Path(model).parent.is_dir()


def _has_safetensors(files: list[str]) -> bool:
    return CONFIG in files and any(".safetensors" in file and "/" not in file for file in files)


def _parts(file: str) -> tuple[str, ...]:
    """All the files of the model that `file` is one of."""
    ending = _ENDING.search(file)
    if ending is None or ending[2] is None or not 1 <= int(ending[1]) <= int(ending[2]):
        return (file,)
    before, after = file[: ending.start(1)], file[ending.end(1) :]
    return tuple(f"{before}{number:05}{after}" for number in range(1, int(ending[2]) + 1))


def _candidates(files: Iterable[str]) -> list[str]:
    """One file of each GGUF that may be a model."""
    usable = [file for file in files if _ENDING.search(file) and not _is_sidecar(file)]
    return sorted({_ENDING.sub(r"\2", file): file for file in sorted(usable, reverse=True)}.values())


def _is_sidecar(file: str) -> bool:
    """A model that was quantised with an importance matrix may say so in its name, but then it has a tag too."""
    name = PurePosixPath(file).name.lower()
    is_imatrix = name.startswith("imatrix") or ("imatrix" in name and _tag(file) in _MADE_WITHOUT_IMATRIX)
    return is_imatrix or bool(_NO_MODEL.search(name))


def _models(candidates: list[str]) -> list[str]:
    return [file for file in candidates if not _MAYBE_DRAFT.search(file)] or candidates


def _stem(file: str) -> str:
    return _ENDING.sub("", file)


def _tag(file: str) -> str | None:
    """The last one in its path: a name may also say what it was quantised from."""
    tags = _TAG.findall(_stem(file).upper())
    return tags[-1] if tags else None


def _choose(candidates: list[str], tag: str | None, holder: str) -> str:
    if not (models := _models(candidates)):
        raise CheckpointError(f"{holder} has no GGUF of a model for the tag {tag!r} to choose; leave the tag out")
    matches = models if tag is None else _matching(candidates, tag)
    if len(matches) == 1:
        return matches[0]
    tags = [_tag(file) for file in models]
    names = {file: own if own and tags.count(own) == 1 else _stem(file) for file, own in zip(models, tags, strict=True)}
    choices = [names[file] for file in matches or models]
    rest = f" and {len(choices) - _SHOWN} more" if len(choices) > _SHOWN else ""
    found = f"{len(matches)} GGUFs" if matches else "no GGUF"
    raise CheckpointError(
        f"{holder} has {found}{'' if tag is None else f' for the tag {tag!r}'}; choose from"
        f" {', '.join(choices[:_SHOWN])}{rest}, as in '{holder}:{choices[0]}'"
    )


def _matching(candidates: list[str], asked: str) -> list[str]:
    """By the most exact of these that any file has: its path, its name, its tag, its tag without `UD-`.

    What may be a draft is found by its path or its name alone.
    """
    models, wanted = _models(candidates), _stem(asked).upper()
    spellings = (
        (candidates, lambda file: _stem(file).upper()),
        (candidates, lambda file: PurePosixPath(_stem(file)).name.upper()),
        (models, _tag),
        (models, lambda file: (tag := _tag(file)) and tag.removeprefix("UD-")),
    )
    for files, spelling in spellings:
        if matches := [file for file in files if spelling(file) == wanted]:
            return matches
    return []
