"""The Hub's real client, against a server that stands in for the Hub."""

import contextlib
import hashlib
import http.server
import json
import shutil
import threading
import time
import tracemalloc
import types
import urllib.parse
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.numpy
from support import ggufs, quantizers
from support.checkpoints import small_model, update_json, write_byte_tokenizer
from support.vocabularies import write_tiktoken

from jax_moe_offload import CheckpointError, load
from jax_moe_offload.checkpoint import Checkpoint
from jax_moe_offload.models import checkpoint_decoder

MODEL, COMMIT = "owner/name", "a" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, self.path.partition("?")[0]
        request = "range" if "range" in self.headers else "tree" if "/tree/" in path else path.split("/")[1]
        if request in hub.silent:
            return hub.ended.wait()
        if hub.failures.get(request):
            return self.reply(hub.failures[request].pop())
        if request == "range" and hub.whole_file:
            return self.send_whole(hub.whole_file)
        paths = filter(Path.is_file, hub.folder.rglob("*"))
        files = {file.relative_to(hub.folder).as_posix(): file.read_bytes() for file in paths}
        name = urllib.parse.unquote(path).split("/", 5 if "/resolve/" in path else -1)[-1]
        if hub.gated and (hub.gated == "all" or "/resolve/" in path):
            return self.reply(403, X_Error_Code="GatedRepo", X_Error_Message="You are not in the authorized list.")
        if "/tree/" in path:
            tree = [dict(type="file", path=name, size=len(data), oid=digest(data)) for name, data in files.items()]
            return self.reply(200, json.dumps(tree).encode())
        if path.startswith("/api/"):
            if "/revision/" in path and name not in ("main", "v2", COMMIT):
                return self.reply(404, X_Error_Code="RevisionNotFound")
            hub.revisions.append(name)
            return self.reply(200, json.dumps({"id": MODEL, "sha": COMMIT}).encode())
        hub.commits.add(path.split("/")[4])
        if name not in files:
            return self.reply(404, X_Error_Code="EntryNotFound")
        if self.command == "GET" and "range" not in self.headers:
            hub.fetched.append(name)
        elif self.command == "GET":
            hub.ranged.append(name)
            first, last = map(int, self.headers["range"].removeprefix("bytes=").split("-"))
            hub.ranged_bytes += len(part := files[name][first : last + 1])
            return self.reply(206, part)
        return self.reply(200, files[name], ETag=digest(files[name]), X_Repo_Commit=COMMIT)

    do_HEAD = do_GET

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def send_whole(self, path):
        self.send_response(200)
        self.send_header("Content-Length", str(path.stat().st_size))
        self.end_headers()
        with path.open("rb") as file, contextlib.suppress(OSError):
            shutil.copyfileobj(file, self.wfile)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub = types.SimpleNamespace(folder=tmp_path / "repository", gated=None, fetched=[], revisions=[])
        server.hub.ranged, server.hub.ranged_bytes, server.hub.commits = [], 0, set()
        # Faults, by the kind of request: "api", "tree", "range", or "owner" for a whole file.
        server.hub.silent, server.hub.failures, server.hub.whole_file = (), {}, None
        server.hub.ended = threading.Event()
        server.hub.folder.mkdir()
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in dict(
            ENDPOINT=address,
            HUGGINGFACE_CO_URL_TEMPLATE=address + "/{repo_id}/resolve/{revision}/{filename}",
            HF_HUB_CACHE=str(tmp_path / "cache"),
            HF_HUB_OFFLINE=False,
            HF_HUB_DISABLE_IMPLICIT_TOKEN=True,
            HF_HUB_DISABLE_TELEMETRY=True,
        ).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setattr("jax_moe_offload.checkpoint.hub._PAUSES", (0.01,) * 3)
        yield server.hub
        server.hub.ended.set()
        server.shutdown()


def publish(hub, shard_size="1GB", **config):
    small_model("mixtral", num_hidden_layers=1).save_pretrained(hub.folder, max_shard_size=shard_size)
    update_json(hub.folder / "config.json", **config)


def fetched_shards(hub):
    return [name for name in hub.fetched if name.endswith(".safetensors")]


@pytest.mark.parametrize("shard_size", ["1GB", "60KB"])
def test_the_dtype_and_the_head_are_known_before_a_shard_is_fetched(hub, shard_size):
    publish(hub, shard_size, dtype=None, tie_word_embeddings=True)
    with pytest.raises(ValueError, match=r"gpu_memory.*in float32"):
        load(MODEL, gpu_memory="1KiB")
    assert not checkpoint_decoder(Checkpoint.open(MODEL)).tied
    assert not fetched_shards(hub)
    load(MODEL, resident=0).close()
    assert sorted(fetched_shards(hub)) == sorted(path.name for path in hub.folder.glob("*.safetensors"))


def test_a_whole_file_comes_before_an_old_index(hub):
    publish(hub, "60KB")
    publish(hub)
    load(MODEL, resident=0).close()
    assert fetched_shards(hub) == ["model.safetensors"]


def test_an_unknown_quantization_is_refused_before_a_shard_is_fetched(hub):
    publish(hub)
    update_json(hub.folder / "hf_quant_config.json", quantization={"quant_algo": "NVFP4_AWQ"})
    with pytest.raises(CheckpointError, match=r"hf_quant_config\.json.*NVFP4_AWQ"):
        load(MODEL)
    assert not fetched_shards(hub)


def publish_awq(hub):
    """The config does not say that attention is left in floats. Returns the names of the two shards."""
    model = small_model("mixtral", num_hidden_layers=1, intermediate_size=32)
    pack = quantizers.by_name({".experts.": quantizers.awq(16)})
    quantizers.write_packed(model, hub.folder, pack, {"quant_method": "awq", "group_size": 16})
    return quantizers.split_in_two(hub.folder)


QUERY = "model.layers.0.self_attn.q_proj.weight", (48, 48)


def test_formats_come_from_one_range_request_for_each_shard(hub):
    shards = publish_awq(hub)
    source = Checkpoint.open(MODEL).tensors
    assert not hub.ranged
    assert source.format(*QUERY) is None
    assert list(map(str, source.expert_formats("model.layers.0.block_sparse_moe", 7, 48, 32))) == ["awq4"] * 3
    assert source.stored_dtype() == "float32"
    assert sorted(name for name in hub.ranged if name in shards) == shards
    assert not fetched_shards(hub)


def test_formats_come_from_the_config_if_the_headers_are_out_of_reach(hub):
    publish_awq(hub)
    source = Checkpoint.open(MODEL).tensors
    hub.gated = "files"
    assert str(source.format(*QUERY)) == "awq4"


def test_an_unquantised_model_needs_no_header_for_its_formats(hub):
    publish(hub)
    source = Checkpoint.open(MODEL).tensors
    assert source.format(*QUERY) is None
    assert source.expert_formats("model.layers.0.block_sparse_moe", 7, 48, 20) is None
    assert not hub.ranged


def test_the_older_files_of_a_tokenizer_are_fetched(hub):
    publish(hub)
    write_byte_tokenizer(hub.folder)
    update_json(hub.folder / "special_tokens_map.json", eos_token="<done>")
    assert Checkpoint.open(MODEL).stop_ids == {256}


def test_kimis_ranks_are_fetched_without_its_code(hub):
    update_json(hub.folder / "config.json", model_type="kimi_k2")
    _, special = write_tiktoken(hub.folder)
    (hub.folder / "tokenization_kimi.py").write_text("raise SystemExit")
    assert Checkpoint.open(MODEL).stop_ids == {special["[EOS]"]}
    assert sorted(hub.fetched) == ["config.json", "tiktoken.model", "tokenizer_config.json"]


@pytest.mark.parametrize("gated", ["files", "all"])
def test_a_gated_repository_gives_the_hubs_advice(hub, gated):
    (hub.folder / "README.md").write_text("Anyone may read this.")
    huggingface_hub.hf_hub_download(MODEL, "README.md")
    publish(hub)
    hub.gated = gated
    with pytest.raises(CheckpointError, match=r"gated; ask for access.*hf auth login.*not in the authorized list"):
        Checkpoint.open(MODEL)


def test_a_gguf_is_sized_from_its_headers_then_fetched_alone_and_kept_for_offline_use(hub, monkeypatch):
    metadata, tensors = ggufs.tiny_mixtral()
    metadata["general.description"] = "longer than the first request " * 10_000
    tensors["token_embd.weight"] = embedding = np.arange(2**20, dtype=np.float32).reshape(-1, 32)
    (hub.folder / "F32").mkdir()
    ggufs.write(hub.folder / "F32" / "m [1]-F32.gguf", metadata, tensors, split_max_tensors=8)
    for other in ("m-Q8_0.gguf", "mmproj-F32.gguf"):
        (hub.folder / other).write_bytes(b"GGUF")
    with pytest.raises(ValueError, match=r"gpu_memory.*in float32"):
        load(f"{MODEL}:f32", gpu_memory="1KiB")
    assert not hub.fetched and hub.ranged_bytes < embedding.nbytes / 3
    for offline in (False, True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        source = Checkpoint.open(f"{MODEL}:f32").tensors
        np.testing.assert_array_equal(source.read("model.embed_tokens.weight", embedding.shape), embedding)
        assert sorted(hub.fetched) == [f"F32/m [1]-F32-0000{part}-of-00002.gguf" for part in (1, 2)]


def test_a_gguf_of_another_type_is_refused_before_it_is_fetched(hub):
    metadata, tensors = ggufs.tiny_mixtral()
    ggufs.write(hub.folder / "m.gguf", metadata, tensors | {"output.weight": ("TQ1_0", np.zeros((8, 54), np.uint8))})
    with pytest.raises(CheckpointError, match=r"owner/name/m\.gguf has tensors of type TQ1_0"):
        load(MODEL)
    assert not hub.fetched


def test_a_repository_of_ggufs_says_how_to_choose_one(hub):
    for name in ("m-Q4_0.gguf", "m-Q8_0.gguf"):
        (hub.folder / name).write_bytes(b"GGUF")
    with pytest.raises(CheckpointError, match="has 2 GGUFs; choose from Q4_0, Q8_0, as in 'owner/name:Q4_0'"):
        Checkpoint.open(MODEL)
    assert not hub.fetched


def test_a_revision_is_asked_of_the_hub_and_refused_for_a_folder(hub):
    publish(hub)
    Checkpoint.open(MODEL, revision="v2")
    assert hub.revisions[0] == "v2"
    with pytest.raises(CheckpointError, match="RevisionNotFound"):
        Checkpoint.open(MODEL, revision="v3")
    with pytest.raises(ValueError, match="revision='v2' is for a Hub id"):
        Checkpoint.open(hub.folder, revision="v2")


def publish_gguf(hub, embedding_rows=8):
    """With the other files that such repositories have. Returns its name."""
    metadata, tensors = ggufs.tiny_mixtral()
    metadata["general.description"] = "longer than the first request " * 10_000
    tensors["token_embd.weight"] = np.ones((embedding_rows, 32), np.float32)
    for other in (".gitattributes", "config.json", "m-Q8_0.gguf"):
        (hub.folder / other).write_text("{}")
    return ggufs.write(hub.folder / "m-F32.gguf", metadata, tensors).name


def final_norm(model):
    checkpoint = Checkpoint.open(model)
    return checkpoint.tensors.read("model.norm.weight", (checkpoint.config.integer("hidden_size"),))


@pytest.fixture(params=["gguf", "safetensors"])
def model(hub, request):
    """Its name on the Hub, and the patterns of a download that takes no more than it needs."""
    if request.param == "gguf":
        return f"{MODEL}:F32", [publish_gguf(hub)]
    publish(hub, "60KB")
    (hub.folder / ".gitattributes").write_text("")
    return MODEL, ["*.safetensors", "*.json"]


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fault", ["offline", "silent", "silent listing", "down"])
def test_what_hf_download_fetched_opens_without_the_hub(hub, model, fault, monkeypatch, tmp_path):
    name, patterns = model
    huggingface_hub.snapshot_download(MODEL, allow_patterns=patterns)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    if fault == "offline":
        go_offline(monkeypatch)
    elif fault == "silent listing":
        shutil.rmtree(next(tmp_path.glob("cache/*/trees")))  # as an older client leaves the cache
    hub.silent = {"silent": ("api", "tree", "range", "owner"), "silent listing": ("tree",)}.get(fault, ())
    hub.failures = {"api": [503] * 99} if fault == "down" else {}
    start = time.monotonic()
    assert final_norm(name).any()
    assert time.monotonic() - start < 8


@pytest.mark.parametrize("request_kind", ["api", "tree"])
def test_a_silent_hub_is_named_if_nothing_is_cached(hub, request_kind, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    hub.silent = (request_kind,)
    with pytest.raises(CheckpointError, match=r"fetching it from the Hub failed.*Timeout"):
        Checkpoint.open(MODEL)


def test_what_the_cache_lacks_is_named_offline(hub, monkeypatch):
    huggingface_hub.snapshot_download(MODEL, allow_patterns=publish_gguf(hub))
    go_offline(monkeypatch)
    with pytest.raises(CheckpointError, match=r"the tag 'Q8_0' is not in the cache.*offline"):
        Checkpoint.open(f"{MODEL}:Q8_0")


@pytest.mark.parametrize("left_out", ["chat_template.jinja", "hf_quant_config.json"])
def test_a_small_file_that_a_download_left_out_is_not_missed_in_silence(hub, left_out, monkeypatch):
    publish(hub)
    (hub.folder / left_out).write_text("{}")
    huggingface_hub.snapshot_download(MODEL, ignore_patterns=[left_out])
    go_offline(monkeypatch)
    is_needed = left_out.endswith(".json")
    with pytest.raises(CheckpointError, match=left_out) if is_needed else pytest.warns(RuntimeWarning, match=left_out):
        Checkpoint.open(MODEL)


@pytest.mark.parametrize(("request_kind", "status"), [("api", 503), ("tree", 502), ("range", 429)])
def test_one_failed_request_is_made_again(hub, model, request_kind, status):
    hub.failures = {request_kind: [status]}
    checkpoint = Checkpoint.open(model[0])
    assert (checkpoint.config.text("dtype") if ":" in model[0] else checkpoint.tensors.stored_dtype()) == "float32"
    assert not hub.failures[request_kind]


@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_a_mirror_that_ignores_ranges_is_not_read_into_memory(hub, kind):
    if kind == "gguf":
        hub.whole_file = hub.folder / publish_gguf(hub, 2**18)
    else:
        hub.whole_file = hub.folder / "model.safetensors"
        update_json(hub.folder / "config.json")
        safetensors.numpy.save_file({"model.embed_tokens.weight": np.ones((2**18, 32), np.float32)}, hub.whole_file)
    huggingface_hub.snapshot_download(MODEL, allow_patterns="config.json")
    hub.folder = hub.folder.with_name("empty")  # Otherwise this server would read every file for each request.
    tracemalloc.start()
    try:
        checkpoint = Checkpoint.open(f"{MODEL}:F32" if kind == "gguf" else MODEL)
        assert (checkpoint.config.text("dtype") or checkpoint.tensors.stored_dtype()) == "float32"
        assert tracemalloc.get_traced_memory()[1] < hub.whole_file.stat().st_size / 3
    finally:
        tracemalloc.stop()


def test_weights_are_fetched_last_and_from_the_same_commit(hub):
    publish(hub)
    checkpoint = Checkpoint.open(MODEL)
    hub.revisions.clear()
    hub.commits.clear()
    assert not fetched_shards(hub)
    checkpoint.tensors.read("model.norm.weight", (48,))
    assert fetched_shards(hub) and hub.commits == {COMMIT} and not hub.revisions


def test_a_failed_download_names_the_model(hub, monkeypatch):
    def download(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(CheckpointError, match=r"owner/name.*no route"):
        Checkpoint.open(MODEL)
