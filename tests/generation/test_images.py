"""Models that see: against transformers, and bit for bit against themselves."""

import concurrent.futures
import dataclasses

import jax
import numpy as np
import pytest
from support.checkpoints import relative_error, update_json
from support.seeing import FIRST_ID, Reference, asking, data_url, noise, part, saved
from support.serving import BODIES, CHAT, COUNT, MESSAGES, RESPONSES, client_of, refusal, serving

from jax_moe_offload.conversation.album import UNSEEN
from jax_moe_offload.conversation.pictures import Picture
from jax_moe_offload.engine import image_encoder, image_programs
from jax_moe_offload.engine.compiler import Program
from jax_moe_offload.engine.page_memory import PageMemory
from jax_moe_offload.engine.programs import Key
from jax_moe_offload.engine.span import Span
from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.generation import load
from jax_moe_offload.loading.setup import Setup

WIDE, TALL, LARGE = noise(330, 150), noise(100, 420, 1), noise(610, 500, 2)  # Qwen scales the first two up.
OPTIONS = {"max_context": 1024, "max_batch": 2, "resident": 0.5, "drafts": 0}


def answer(llm, messages, tokens=6):
    return llm.respond(messages, max_new_tokens=tokens, temperature=0, logprobs=20)


def errors(llm, reference, *pieces):
    """Of an answer's likeliest log-probabilities, against transformers."""
    llm.stop_ids = frozenset()
    prompt, found = llm.prompt_ids(asking(*pieces)), answer(llm, asking(*pieces))
    images = [piece for piece in pieces if not isinstance(piece, str)]
    expected = reference.logprobs(prompt + found.token_ids[:-1], images)[len(prompt) - 1 :]
    assert len(prompt) == llm.count_tokens(asking(*pieces)) and len(found.logprobs) == 6
    return np.abs(
        [list(own.top.values()) - row[list(own.top)] for own, row in zip(found.logprobs, expected, strict=True)]
    )


def assert_history_changes_nothing(llm, monkeypatch, tokens=1):
    """The prompts fork before an image, at one of the same size, and after one. More `tokens` compile more steps."""
    llm.stop_ids, opening = frozenset(), "a" * 122  # The first image begins on a page's last token, or just after it.
    conversations = [
        asking(opening[1:], WIDE, TALL, WIDE, TALL, WIDE, "?"),
        asking(opening[1:], noise(330, 150, 3), "?"),
        asking(opening[1:], WIDE, TALL, "b" * 70),
        asking(opening, WIDE, "?"),
        asking(opening * 2),
    ]
    first = [answer(llm, messages, tokens) for messages in conversations * 2]
    assert first[1].cached_tokens <= 64 and all(found.cached_tokens >= 128 for found in first[5:])

    llm.reuse_prefixes = False
    monkeypatch.setattr(image_encoder, "KEPT_BYTES", 0)
    with concurrent.futures.ThreadPoolExecutor(5) as clients:
        together = list(clients.map(lambda messages: answer(llm, messages, tokens).logprobs, conversations))
    assert [found.logprobs for found in first] == together * 2
    monkeypatch.setattr(PageMemory, "best_span", lambda *_: llm.plan.layout.chunk)  # Spans then end amid the images.
    assert answer(llm, conversations[0], tokens).logprobs == together[0]


@pytest.mark.parametrize("family", ["gemma4", "qwen4_exp"])
def test_images_are_read_as_by_transformers_whatever_came_before(family, device, tmp_path, monkeypatch):
    reference = Reference(family, tmp_path)
    with load(tmp_path, device=device, **OPTIONS) as llm:
        pieces = "Look", WIDE, TALL, "and" * 30, LARGE, "<|image|><|image_pad|>"
        assert errors(llm, reference, *pieces).max() < 2e-4
        assert_history_changes_nothing(llm, monkeypatch, 3 if family == "qwen4_exp" else 1)  # Each row has its shift.


@pytest.mark.gpu
@pytest.mark.parametrize("kv_dtype", [None, "int8"])
@pytest.mark.parametrize("family", ["gemma4", "qwen3_5_moe", "qwen4_exp"])
def test_the_kernels_read_images_alike_whatever_came_before(family, kv_dtype, tmp_path, monkeypatch):
    sizes = {"hidden_size": 128, "head_dim": 256, "global_head_dim": 512, "indexer_head_dim": 128}
    sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "indexer_budget": 400}
    reference = Reference(family, tmp_path, **sizes)
    with load(tmp_path, dtype="float16", kv_dtype=kv_dtype, **OPTIONS) as llm:
        # Rounding changes an expert of a few tokens. If Gemma's tokens did not look ahead, the median would be 0.14.
        assert np.median(errors(llm, reference, "Look", WIDE, TALL, "?")) < 0.03
        assert_history_changes_nothing(llm, monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gemma4", "qwen3_5_moe"])
def test_a_published_encoder_stays_within_its_scratch_and_then_leaves(family, tmp_path, monkeypatch):
    sizes = {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16, "head_dim": 72}
    sizes |= dict.fromkeys(("num_heads", "num_attention_heads", "num_key_value_heads"), 16)
    Reference(family, tmp_path, sizes | {"position_embedding_size": 10240}, head_dim=64, global_head_dim=64)
    used, call = [], Program.__call__

    def in_use():
        return jax.devices()[0].memory_stats()["bytes_in_use"]

    def measured(program, *arguments):
        results = jax.block_until_ready(call(program, *arguments))
        if any(program is llm._engine._programs()[Key(name)] for name in image_programs.SOURCES if "patches" in name):
            used.append(in_use() + program.compiled.memory_analysis().temp_size_in_bytes)
        return results

    with load(tmp_path, dtype="bfloat16", **OPTIONS | {"max_context": 4200}) as llm:
        answer(llm, asking(WIDE), 1)
        before, slots = in_use(), llm.memory().experts
        monkeypatch.setattr(Program, "__call__", measured)
        answer(llm, asking(noise(2048, 2048)), 1)
        pages = llm.plan.cache_bytes + llm.pool.arenas[0].plan.piece_bytes
        assert 2**26 < max(used) - before <= llm.plan.layout.encoder_scratch + pages
        assert in_use() - before <= pages and llm.memory().experts == slots


@pytest.fixture(scope="module")
def qwen(convert, tmp_path_factory):
    """A GGUF beside its mmproj: the reference, and a function that loads it."""
    folder = tmp_path_factory.mktemp("qwen")
    reference = Reference("qwen3_5_moe", source := folder / "source")
    gguf = convert(source, folder / "model.gguf", "--no-mtp", pre="qwen35")
    convert(source, folder / "mmproj-F32.gguf", "--mmproj")
    options = OPTIONS | {"device": jax.devices("cpu")[0], "dtype": "float32", "prefix_folder": folder / "prefixes"}
    return reference, lambda: load(gguf, **options)


@pytest.fixture(scope="module")
def qwen_llm(qwen):
    with qwen[1]() as llm:
        yield llm


def test_a_gguf_sees_with_its_mmproj_and_saves_its_prefixes(qwen, tmp_path):
    reference, load_qwen = qwen
    WIDE.save(path := tmp_path / "wide.png")
    with load_qwen() as llm:
        assert errors(llm, reference, "Look", LARGE, "?").max() < 2e-4
        chat = llm.chat(temperature=0, logprobs=20)
        first = chat.send("What is it?", 6, images=[path])
        path.unlink()
        assert chat.send("And?", 1).cached_tokens == 64
        assert llm.prompt_ids(chat.messages).count(FIRST_ID + 1) == 6 * 12
    with load_qwen() as llm:
        llm.stop_ids = frozenset()
        other, again = (answer(llm, asking(image, "What is it?")) for image in (noise(330, 150, 3), WIDE))
        assert (other.cached_tokens, again.cached_tokens) == (0, 64) and again.logprobs == first.logprobs


def test_a_chat_drops_its_oldest_turn_for_an_image_past_the_limit(qwen_llm, monkeypatch):
    monkeypatch.setattr("jax_moe_offload.conversation.album.MOST_IMAGES", 2)
    chat = qwen_llm.chat()
    chat.messages += [*asking(WIDE), {"role": "assistant", "content": "a"}] * 2
    assert chat.make_room("And?", 1) == []
    assert len(chat.make_room("And?", 1, images=[TALL])) == len(chat.messages) == 2


def test_an_image_that_cannot_be_encoded_fails_only_its_request(qwen_llm, monkeypatch):
    def pixels(picture, height, width):
        raise MemoryError

    monkeypatch.setattr(qwen_llm, "stop_ids", frozenset())
    expected = answer(qwen_llm, asking("?"), 100).logprobs
    monkeypatch.setattr(Picture, "pixels", pixels)
    failing = qwen_llm.respond_stream(asking(noise(330, 150, 4)), max_new_tokens=1)
    other = qwen_llm.respond_stream(asking("?"), max_new_tokens=100, temperature=0, logprobs=20)
    other.start()
    with pytest.raises(RuntimeError, match="image 1 of the prompt could not be encoded: MemoryError"):
        failing.result()
    assert other.result().logprobs == expected


def test_a_prompt_holds_only_the_embeddings_of_its_next_span(qwen_llm, monkeypatch):
    held, finish = [], Span.finish

    def counting(span):
        held.extend(len(sequence.embeddings) for sequence in span.ends)
        finish(span)

    messages = asking(*(noise(256, 256, seed) for seed in range(5, 13)))  # Each has 64 tokens.
    monkeypatch.setattr(qwen_llm, "reuse_prefixes", False)
    expected, reader = answer(qwen_llm, messages, 1).logprobs, qwen_llm._engine._worker.loop._reader
    for part_of_engine in (reader, reader._encoder):
        monkeypatch.setattr(part_of_engine, "_layout", dataclasses.replace(reader._layout, span=64))
    monkeypatch.setattr(Span, "finish", counting)
    assert answer(qwen_llm, messages, 1).logprobs == expected and max(held) == 2


def in_each_protocol(url):
    """Bodies by route, with the image in the user's message and in a tool's result."""
    image, text, function = (
        {"type": "image_url", "image_url": {"url": url}},
        part("?"),
        {"name": "f", "arguments": "{}"},
    )
    chat = [
        {"role": "user", "content": [image, text]},
        {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]},
        {"role": "tool", "tool_call_id": "a", "content": [text, image]},
    ]
    image, text = {"type": "input_image", "image_url": url, "detail": "auto"}, {"type": "input_text", "text": "?"}
    responses = [
        {"role": "user", "content": [image, text]},
        {"type": "function_call", "call_id": "a", **function},
        {"type": "function_call_output", "call_id": "a", "output": [text, image]},
    ]
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    image = {"type": "image", "source": source if url.startswith("data:") else {"type": "url", "url": url}}
    messages = [
        {"role": "user", "content": [image, part("?")]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [part("?"), image]}]},
    ]
    turns = {CHAT: {"messages": chat}, RESPONSES: {"input": responses}, MESSAGES: {"messages": messages}}
    return {route: BODIES[route] | own | {"temperature": 0} for route, own in turns.items()}


def test_every_protocol_takes_images_and_fetches_none(qwen_llm):
    with serving(qwen_llm) as server, client_of(server.url) as http:
        bodies = in_each_protocol(data_url(saved(TALL)))
        expected = qwen_llm.respond(bodies[CHAT]["messages"], max_new_tokens=4, temperature=0)
        found = {route: http.post(route, json=body).json() for route, body in bodies.items()}
        assert found[CHAT]["choices"][0]["message"]["content"] == expected.content
        # The others' prompts are the same, images and all, or they would not find its pages.
        cached = found[RESPONSES]["usage"]["input_tokens_details"]["cached_tokens"]
        assert cached == found[MESSAGES]["usage"]["cache_read_input_tokens"] == 192 < expected.prompt_tokens
        counted = http.post(COUNT, json={"messages": bodies[MESSAGES]["messages"]}).json()
        assert counted["input_tokens"] == expected.prompt_tokens

        for url, cause in (
            (f"{server.url}/page/icon.svg", "nothing is fetched"),
            (data_url(saved(TALL)[:-200]), "damaged"),
            (data_url(saved(noise(1000, 1000))[:5000]), "prompt is too long"),  # before it is decoded
        ):
            for route, body in in_each_protocol(url).items():
                assert cause in refusal(http.post(route, json=body), 400)


def setup_of(model, vision="auto"):
    return Setup.of(
        model, None, "float32", 1024, None, 1, {"resident": 0.5, "device": jax.devices("cpu")[0]}, vision=vision
    )


def weights_of(vision):
    return vision.read(np.dtype(np.float32), lambda *_: None)


def test_an_mmproj_is_the_encoder_that_it_was_converted_from(convert, tmp_path):
    Reference("gemma4", source := tmp_path / "source", {"hidden_size": 32})
    (tmp_path / "Q8_0").mkdir()
    (tmp_path / "mmproj-BF16.gguf").write_bytes(b"another model's, and damaged")
    update_json(source / "preprocessor_config.json", max_soft_tokens=280)  # No mmproj says how many.
    gguf, mmproj = (
        convert(source, tmp_path / "Q8_0/model.gguf"),
        convert(source, tmp_path / "mmproj-F32.gguf", "--mmproj"),
    )
    original, converted = setup_of(source).vision, setup_of(gguf).vision
    assert converted.tower == original.tower and converted.tower.looks_ahead
    expected = weights_of(original)
    jax.tree.map(np.testing.assert_array_equal, weights_of(converted), expected)

    seeing, blind = setup_of(gguf).plan, setup_of(gguf, "off").plan
    assert seeing.pool.slots == blind.pool.slots and seeing.layout.idle_scratch == blind.layout.idle_scratch
    assert seeing.layout.prompt_scratch == blind.layout.prompt_scratch and seeing.ram_bytes > blind.ram_bytes

    convert(source, mmproj, "--mmproj", "--model-name=Another", "--outtype=q8_0")
    with pytest.warns(RuntimeWarning, match="will not see images.*another general.name"):
        assert setup_of(gguf).vision is None
    rounding = jax.tree.leaves(jax.tree.map(relative_error, weights_of(setup_of(gguf, mmproj).vision), expected))
    assert 1e-3 < max(rounding) < 1e-2
    with pytest.raises(CheckpointError, match="is not an image encoder"):
        setup_of(gguf, gguf)


def test_a_checkpoint_that_has_lost_its_encoder_still_loads(tmp_path):
    reference = Reference("qwen3_5_moe", tmp_path)
    kept = {name: tensor for name, tensor in reference.model.state_dict().items() if "merger" not in name}
    reference.model.save_pretrained(tmp_path, state_dict=kept)
    with pytest.warns(RuntimeWarning, match="will not see images.*merger"):
        llm = load(tmp_path, device=jax.devices("cpu")[0], **OPTIONS)
    with llm, pytest.raises(ValueError, match="this model cannot see"):
        llm.respond(asking(WIDE))
    result = in_each_protocol("data:,")[CHAT]["messages"][1:]
    assert UNSEEN in llm.tokenizer.decode(llm.prompt_ids([*asking("?"), *result]))
