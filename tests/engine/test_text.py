"""From tokens to text, and to places in it. No model is needed."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from support.answers import prompter_of
from support.vocabularies import write_byte_fallback

from jax_moe_offload.checkpoint import Tokenizer
from jax_moe_offload.engine.text import AnswerText, Detokenizer
from jax_moe_offload.server.protocols.text_offsets import TextOffsets


@pytest.fixture(scope="module")
def tokenizer():
    return prompter_of("qwen3").tokenizer


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.data())
def test_any_bytes_come_out_as_the_tokenizer_decodes_them(tokenizer, data):
    ids = data.draw(st.lists(st.sampled_from(tokenizer.encode("a é猫🌞\ufffd<|turn|><think>")), max_size=12))
    detokenizer = Detokenizer(tokenizer, [])
    assert "".join(map(detokenizer.add, ids)) + detokenizer.held_text() == tokenizer.decode(ids)


@pytest.mark.parametrize("byte_fallback", [False, True])
def test_a_run_of_replacement_characters_comes_as_it_is_made(tokenizer, tmp_path, byte_fallback):
    if byte_fallback:
        write_byte_fallback(tmp_path)
        tokenizer = Tokenizer(tmp_path / "tokenizer.json")
    first, stray, last = tokenizer.encode("\ufffd", add_special_tokens=False)[-3:]
    for ids, pieces in (([stray], ["\ufffd"]), ([first, stray, last], ["", "", "\ufffd"])):
        assert list(map(Detokenizer(tokenizer, []).add, ids * 50)) == pieces * 50
    assert list(map(Detokenizer(tokenizer, []).add, [first] * 50)) == ["", *["\ufffd"] * 49]


@pytest.mark.parametrize(
    ("stop", "shown"), [("<|turn|>", "a"), ("<|turn|>user", "ab"), ("b<|turn|>u", "a"), ("user<think>", "ab")]
)
def test_a_stop_string_may_hold_a_special_token(tokenizer, stop, shown):
    text = AnswerText.behind([], tokenizer, [stop])
    pieces = [
        "" if text.stop_string else text.add(token) for token in tokenizer.encode("a<|turn|>b<|turn|>user<think>")
    ]
    assert ("".join(pieces) + text.finish(), text.stop_string) == (shown, stop)


@pytest.mark.parametrize(
    ("as_ids", "echo", "expected"),
    [(False, True, [0, 8, 9, 9, 10, 11, 11, 12]), (True, True, [0, 0, 1, 2, 2, 3, 3, 4]), (False, False, [0, 1, 1, 2])],
)
def test_an_offset_is_where_the_token_stands_in_the_text(tokenizer, as_ids, echo, expected):
    prompt = tokenizer.encode("<|turn|>aé")
    answer = [*tokenizer.encode("b<|turn|>"), tokenizer.encode("é")[0], *tokenizer.encode("c")]  # with a stray byte
    offsets = TextOffsets(tokenizer, prompt if as_ids else "<|turn|>aé", echo).fork()
    assert list(map(offsets.add, prompt * echo + answer)) == expected


def test_the_space_that_a_tokenizer_puts_before_a_prompt_takes_no_place(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁one": 0, "▁two": 1}, unk_token="▁one"))
    words.pre_tokenizer, words.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    words.save(str(tmp_path / "tokenizer.json"))
    for prompt in ("one two", [0, 1]):
        offsets = TextOffsets(Tokenizer(tmp_path / "tokenizer.json"), prompt, echo=True)
        assert list(map(offsets.add, [0, 1, 0, 1])) == [0, 3, 7, 11]
