"""A checkpoint's tensors by name, whichever shard they are in and however they are spelt."""

import functools
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath

import numpy as np

from jax_moe_offload.checkpoint.folder import CONFIG, INDEX, Folder, changed, damaged
from jax_moe_offload.checkpoint.original_names import module_name
from jax_moe_offload.checkpoint.safetensors import FLOATS, Header, SafetensorsFile, read_header
from jax_moe_offload.errors import CheckpointError

_SINGLE_FILE = "model.safetensors"
_HEADER_REQUESTS = 16  # at once
_FETCH_SHARDS = "download every file that the index lists"

# Part of a name as it is asked for, and as it may be in a file.
_SPELLINGS = (
    (".block_sparse_moe.", ".mlp."),
    (".experts.gate_up_proj", ".input_linear.weight"),
    (".experts.down_proj", ".output_linear.weight"),
    (".router.weight", ".router.layer.weight"),
    (".shared_expert.", ".shared_experts."),
    (".gate.e_score_correction_bias", ".experts.e_score_correction_bias"),
    (".sinks", ".attention_sink_bias"),
)
# A multimodal model adds a prefix, and a model that was saved without its head has none.
_PREFIX = re.compile(
    r"^(model\.|backbone\.)?(language_model\.(model\.)?)?(?=(embed_tokens|embeddings|layers|norm|norm_f|hyper_\w+)\.)"
)
_ENCODER_PREFIX = re.compile(r"^(model\.)?(language_model\.)?(?=(visual|vision_tower|embed_vision)\.)")
_NESTED_EXPERTS = re.compile(r"^(model\.layers\.\d+)\.moe\.experts\.")  # as some quantisers save Gemma's
_RENAMED = {
    "model.embeddings.": "model.embed_tokens.",
    "model.norm_f.": "model.norm.",
    "language_model.lm_head.": "lm_head.",
}


class Index:
    """Fetches and opens the shards when it is first asked about a tensor.

    As in transformers, a whole file comes before an index, which may be left from an earlier save, and an index only
    tells which files to open. `weights_file` names another whole file or index.
    """

    def __init__(self, folder: Folder, weights_file: str | None = None) -> None:
        self._folder = folder
        self._config = folder.read_optional_json(CONFIG)
        self._candidates = [weights_file] if weights_file else [_SINGLE_FILE, INDEX]
        self._check_inside(self._candidates, CONFIG)
        self._hub_headers: dict[str, dict[str, Header]] = {}

    def __contains__(self, name: str) -> bool:
        """A tensor whose shard is missing counts, so that asking for it names the shard."""
        return any(
            spelling in self._tensors or (spelling in self._listed and self._listed[spelling] not in self._shards)
            for spelling in _spellings(name)
        )

    @property
    def is_fetched(self) -> bool:
        """Whether the files are here, as far as they can be."""
        if not self._folder.online:
            return True
        entry = self._entry()
        return entry is not None and all(map(self._folder.has, self._files(entry)))

    def peek(self, name: str) -> str | None:
        """The tensor's dtype, or None if there is no such tensor. It reads headers, and fetches no shard."""
        if self.is_fetched:
            shard, stored_name = self._tensors.get(name, (None, name))
            return shard.entries[stored_name].dtype if shard else None
        for entry in self._candidates:
            if _is_index(entry):
                self._folder.fetch([entry])
            listed = self._weight_map(entry).get(name)
            for file in sorted(self._files(entry), key=lambda file: file != listed):
                headers = self._hub_header(file)
                if headers and name in headers:
                    return headers[name].dtype
                if headers is not None and file == entry:
                    return None
        return None

    def peek_header(self, name: str) -> Header | None:
        """As `header`, but it fetches no shard. The first call reads every header, and None may mean out of reach."""
        return next(filter(None, map(self._peeked.get, _spellings(name))), None)

    def peek_names(self, prefix: str) -> list[str]:
        """The names that start so, as far as `peek_header` knows them."""
        prefixes = tuple(_spellings(prefix))
        return [name for name in self._peeked if name.startswith(prefixes)]

    def header(self, name: str) -> Header | None:
        for spelling in _spellings(name):
            if spelling in self._tensors:
                shard, stored_name = self._tensors[spelling]
                return shard.header(stored_name)
        return None

    def name_in_files(self, name: str) -> str | None:
        return next((self._tensors[spelling][1] for spelling in _spellings(name) if spelling in self._tensors), None)

    def view(self, name: str, shape: tuple[int, ...], dtypes: Sequence[str] = FLOATS) -> np.ndarray:
        """The tensor as a read-only view of its file, once sure of its shape and that it has one of `dtypes`."""
        shard, stored_name = self._find(name, shape, dtypes)
        return shard.view(stored_name)

    def read(self, name: str, shape: tuple[int, ...], dtypes: Sequence[str] = FLOATS) -> np.ndarray:
        """A copy of what `view` returns."""
        shard, stored_name = self._find(name, shape, dtypes)
        return shard.read(stored_name)

    def are_equal(self, first: str, second: str) -> bool:
        """Whether two tensors have the same dtype, shape and bytes."""
        (one, one_name), (other, other_name) = self._locate(first), self._locate(second)
        if one.entries[one_name][:2] != other.entries[other_name][:2]:
            return False
        return all(map(np.array_equal, one.pieces(one_name), other.pieces(other_name)))

    def check_unchanged(self) -> None:
        """Raises if a shard was written, replaced or removed since it was opened."""
        for shard in self._shards.values():
            shard.check_unchanged()

    def file_versions(self) -> list[tuple[int, ...] | None]:
        """Of the shards that are open, when they were opened."""
        return [shard.version for _, shard in sorted(self._shards.items())]

    def missing(self, *names: str) -> CheckpointError:
        """The error for a checkpoint that has none of `names`."""
        spellings = [spelling for name in names for spelling in _spellings(name)]
        for spelling in spellings:
            if (file := self._listed.get(spelling)) in self._shards:
                return damaged(self._folder.path / file, f"it lacks {spelling}, which the index places there")
            if file is not None:
                return self._folder.lacks(file, _FETCH_SHARDS)
        return damaged(self._folder.path, f"it has no tensor {' or '.join(spellings)}")

    def _locate(self, name: str) -> tuple[SafetensorsFile, str]:
        for spelling in _spellings(name):
            if spelling in self._tensors:
                return self._tensors[spelling]
        raise self.missing(name)

    def _find(self, name: str, shape: tuple[int, ...], dtypes: Sequence[str]) -> tuple[SafetensorsFile, str]:
        shard, stored_name = self._locate(name)
        entry = shard.entries[stored_name]
        for aspect, stored, fits, implied in (
            ("dtype", entry.dtype, entry.dtype in dtypes, " or ".join(dtypes)),
            ("shape", list(entry.shape), entry.shape == shape, list(shape)),
        ):
            if not fits:
                raise CheckpointError(
                    f"{stored_name} in {shard.path} has {aspect} {stored}, but the config implies {implied};"
                    " use the config.json that came with these weights"
                )
        return shard, stored_name

    def _hub_header(self, file: str) -> dict[str, Header] | None:
        """Requested once. None if the repository has no such file."""
        snapshot = self._folder.online
        assert snapshot is not None
        if file not in snapshot.sizes:
            return None
        if file not in self._hub_headers:
            read, origin = functools.partial(snapshot.read, file), f"{snapshot.hub_id}/{file}"
            entries = read_header(read, snapshot.sizes[file], origin)
            self._hub_headers[file] = {
                self._usual(name): Header(entry.dtype, entry.shape) for name, entry in entries.items()
            }
        return self._hub_headers[file]

    @functools.cached_property
    def _peeked(self) -> dict[str, Header]:
        try:
            if self.is_fetched:
                return {name: shard.header(stored_name) for name, (shard, stored_name) in self._tensors.items()}
            for entry in self._candidates:
                if _is_index(entry):
                    self._folder.fetch([entry])
                with ThreadPoolExecutor(_HEADER_REQUESTS) as requests:
                    files = list(filter(None, requests.map(self._hub_header, self._files(entry))))
                if files:
                    return {name: header for headers in files for name, header in headers.items()}
        except CheckpointError:  # A plan needs no weights, and a load meets the same error when it reads them.
            pass
        return {}

    @functools.cached_property
    def _tensors(self) -> dict[str, tuple[SafetensorsFile, str]]:
        """Each tensor's shard and its name there. Of two shards that have it, the later one counts."""
        return {self._usual(name): (shard, name) for shard in self._shards.values() for name in shard.entries}

    @functools.cached_property
    def _listed(self) -> dict[str, str]:
        return self._weight_map(self._fetched_entry)

    @functools.cached_property
    def _shards(self) -> dict[str, SafetensorsFile]:
        """A listed file may be absent, as long as none of its tensors is asked for: people delete those of `mtp.*`."""
        files = self._files(self._fetched_entry)
        self._folder.fetch(files)
        shards = {file: SafetensorsFile(self._folder.path / file) for file in files if self._folder.has(file)}
        if not shards:
            raise self._folder.lacks(files[0], _FETCH_SHARDS)
        if repr(self._folder.read_optional_json(CONFIG)) != repr(self._config):
            raise changed(self._folder.path / CONFIG)
        return shards

    @functools.cached_property
    def _fetched_entry(self) -> str:
        if not self.is_fetched:
            self._folder.fetch(self._candidates)
        if (entry := self._entry()) is None:
            raise self._folder.lacks(self._candidates[0], "use a checkpoint saved as safetensors")
        return entry

    def _entry(self) -> str | None:
        """The whole file, or the index, that the weights are found by."""
        return next(filter(self._folder.has, self._candidates), None)

    def _files(self, entry: str) -> list[str]:
        return sorted(set(self._weight_map(entry).values())) if _is_index(entry) else [entry]

    def _weight_map(self, entry: str) -> dict[str, str]:
        if not (_is_index(entry) and self._folder.has(entry)):
            return {}
        weight_map = self._folder.read_json(entry).get("weight_map")
        if not (weight_map and isinstance(weight_map, dict) and all(isinstance(f, str) for f in weight_map.values())):
            raise damaged(self._folder.path / entry, "it has no weight_map from tensors to files")
        self._check_inside(sorted(set(weight_map.values())), entry)
        return {self._usual(name): file for name, file in weight_map.items()}

    def _usual(self, stored_name: str) -> str:
        return _usual(module_name(self._config.get("model_type"), stored_name))

    def _check_inside(self, files: Sequence[str], origin: str) -> None:
        for file in files:
            # Judged by name, since the Hub's cache rightly holds links that lead out of the folder.
            if PurePath(file).is_absolute() or ".." in PurePath(file).parts:
                raise damaged(self._folder.path / origin, f"it points to {file!r}, outside its folder")


def _is_index(file: str) -> bool:
    return file.endswith(".json")


def plain_name(name: str) -> str:
    """The same for every prefix and spelling of a dense tensor's name."""
    return _usual(name).replace(".block_sparse_moe.", ".mlp.").replace(".router.layer.", ".router.")


def _usual(name: str) -> str:
    name = _NESTED_EXPERTS.sub(r"\1.experts.", _PREFIX.sub("model.", _ENCODER_PREFIX.sub("model.", name)))
    return next((new + name.removeprefix(old) for old, new in _RENAMED.items() if name.startswith(old)), name)


def _spellings(name: str) -> list[str]:
    return [name, *(name.replace(ours, theirs) for ours, theirs in _SPELLINGS if ours in name)]
