"""Token ids against transformers, wherever the special tokens are declared, and text from tokens that are bytes."""

import base64
import itertools
import random

import pytest
import tiktoken
import tokenizers
import transformers
from support.checkpoints import small_model, update_json
from support.vocabularies import HARD_TEXTS, KIMI_PATTERN, train_byte_level, write_byte_fallback, write_tiktoken
from tokenizers import decoders, pre_tokenizers

from jax_moe_offload import CheckpointError, load
from jax_moe_offload.checkpoint import Checkpoint, Tokenizer
from jax_moe_offload.conversation.template import ChatTemplate
from jax_moe_offload.engine.text import Detokenizer

TEXT = "<s>a <turn> b12 12<done>e\u0301 <extra>x<image> <|endoftext|><plain> ab"
TEMPLATE = "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}|{{ image_token }}"
CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"


def token(content, **flags):
    usual = dict(lstrip=False, rstrip=False, normalized=False, single_word=False, special=True)
    return {"content": content, **usual, **flags}


def numbered(*tokens):
    return {"added_tokens_decoder": dict(enumerate(tokens, 258))}


def write_byte_level(folder):
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "12", "ab"]
    model = tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, [("1", "2"), ("a", "b")])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "<|endoftext|>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 258)])
    tokenizer.save(str(folder / "tokenizer.json"))


IN_FILE = token("<s>"), token("<|endoftext|>")
DECLARATIONS = {
    "nothing": {},
    "added_tokens_decoder": {
        CONFIG: numbered(*IN_FILE, token("<turn>", lstrip=True, rstrip=True), token("<done>"))
        | {"eos_token": "<done>", "bos_token": "<s>"}
    },
    "a token that is not special": {CONFIG: numbered(*IN_FILE, token("<plain>", special=False))},
    "other flags than the file's": {CONFIG: numbered(token("<s>"), token("<|endoftext|>", lstrip=True))},
    "names only": {CONFIG: {"pad_token": "<turn>", "image_token": "<image>", "eos_token": "<done>"}},
    "a name for a plain token": {CONFIG: {"eos_token": "ab"}},
    "a typed token": {CONFIG: {"eos_token": token("<done>", rstrip=True) | {"__type": "AddedToken"}}},
    "additional_special_tokens": {CONFIG: {"additional_special_tokens": ["<extra>", "<turn>"], "eos_token": "<done>"}},
    "extra_special_tokens": {CONFIG: {"extra_special_tokens": ["<extra>"]}},
    "named extra tokens": {CONFIG: {"extra_special_tokens": {"image_token": "<image>"}}},
    "special_tokens_map": {
        CONFIG: {"eos_token": "<s>"},
        MAP: {"eos_token": token("<done>"), "bos_token": "<s>", "additional_special_tokens": ["<turn>"]},
    },
    "an outdated special_tokens_map": {CONFIG: numbered(*IN_FILE) | {"eos_token": "<s>"}, MAP: {"eos_token": "<done>"}},
    "added_tokens": {ADDED: {"<plain>": 261, "<done>": 260}, MAP: {"eos_token": "<done>"}},
    "split_special_tokens": {CONFIG: {"split_special_tokens": True}},
    "add_bos_token": {CONFIG: {"add_bos_token": False, "add_eos_token": True, "eos_token": "<done>"}},
    "add_prefix_space": {CONFIG: {"add_prefix_space": True}},
}
CLASSES = [
    ("granitemoe", "GPT2Tokenizer"),
    ("deepseek_v3", "LlamaTokenizerFast"),
    ("olmoe", None),
    ("qwen3_moe", "PreTrainedTokenizerFast"),
    ("qwen3_moe", "Qwen2Tokenizer"),
    ("qwen3_5_moe", "Qwen2Tokenizer"),
]


@pytest.mark.parametrize(("family", "kind"), CLASSES)
@pytest.mark.parametrize("files", DECLARATIONS.values(), ids=DECLARATIONS)
def test_ids_text_and_stop_ids_are_those_of_transformers(tmp_path, files, family, kind):
    write_byte_level(tmp_path)
    assert_as_in_transformers(tmp_path, files, family, kind)


@pytest.mark.parametrize("kind", [None, "Qwen2Tokenizer", "PreTrainedTokenizerFast"])
@pytest.mark.parametrize(
    "family",
    ["deepseek_v2", "glm4_moe_lite", "kimi_k25", "minimax_m2", "nemotron_h", "qwen3_next", "qwen4_exp", "qwen4_moe"],
)
def test_a_family_gets_the_class_that_transformers_picks(tmp_path, family, kind):
    train_byte_level().save(str(tmp_path / "tokenizer.json"))
    assert_as_in_transformers(tmp_path, {CONFIG: {"eos_token": "<done>"}}, family, kind, "".join(HARD_TEXTS))


@pytest.mark.parametrize("kind", [None, "GemmaTokenizer"])
@pytest.mark.parametrize("case", ["nothing", "names only", "named extra tokens", "add_bos_token", "add_prefix_space"])
def test_gemmas_class_puts_no_space_before_a_text(tmp_path, case, kind):
    write_byte_fallback(tmp_path, ["<bos>", "<eos>", "<unk>", "<pad>", "<mask>"])
    assert_as_in_transformers(tmp_path, DECLARATIONS[case], "gemma4", kind, f"a {TEXT}<mask> a")


def assert_as_in_transformers(tmp_path, files, family, kind, text=TEXT):
    update_json(tmp_path / "config.json", model_type=family)
    update_json(tmp_path / CONFIG, chat_template=TEMPLATE, **{"tokenizer_class": kind} if kind else {})
    for name, values in files.items():
        update_json(tmp_path / name, **values)
    theirs, checkpoint = transformers.AutoTokenizer.from_pretrained(tmp_path), Checkpoint.open(tmp_path)
    ours, ids = checkpoint.tokenizer, theirs.encode(text)
    assert ours.encode(text) == ids
    assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert checkpoint.stop_ids == {theirs.eos_token_id} - {None}
    expected = theirs.apply_chat_template([{"role": "user", "content": ""}], tokenize=False)
    assert ChatTemplate(ours.folder, ours.named_tokens).render([], {}) == expected


@pytest.mark.parametrize("values", [{"added_tokens_decoder": []}, numbered({"lstrip": True}), {"eos_token": 2}])
def test_a_wrongly_declared_token_is_refused(tmp_path, values):
    write_byte_level(tmp_path)
    update_json(tmp_path / CONFIG, **values)
    with pytest.raises(CheckpointError, match=f"{CONFIG}.*declares a token wrongly"):
        Tokenizer(tmp_path / "tokenizer.json")


@pytest.mark.parametrize("write", [write_byte_fallback, write_byte_level])
def test_each_character_comes_with_its_last_token_wherever_the_prompt_ends(tmp_path, write):
    write(tmp_path)
    tokenizer = Tokenizer(tmp_path / "tokenizer.json")
    text = f"b c🌞\n\n猫猫猫猫猫猫é🌞{'<s>' * 20} c\n"
    ids = tokenizer.encode(text, add_special_tokens=False)
    decoded = (tokenizer.decode(ids[:end]).rstrip("\ufffd") for end in range(len(ids) + 1))
    whole = list(itertools.accumulate(decoded, lambda *texts: max(texts, key=len)))
    pieces = [after.removeprefix(before) for before, after in itertools.pairwise(whole)]
    assert "".join(pieces) == text.replace("<s>", "")
    for cut in range(len(ids)):
        assert list(map(Detokenizer(tokenizer, ids[:cut]).add, ids[cut:])) == pieces[cut:]


def test_a_stray_byte_does_not_repeat_what_was_shown(tmp_path):
    write_byte_fallback(tmp_path)
    tokenizer = Tokenizer(tmp_path / "tokenizer.json")
    detokenizer = Detokenizer(tokenizer, tokenizer.encode("b猫"))
    assert "".join(map(detokenizer.add, map(tokenizer.token_id, ["<0xFF>", "c"]))) == "\ufffdc"


def test_a_chat_does_not_double_the_space_that_its_template_writes(tmp_path):
    small_model("mixtral", num_hidden_layers=1, vocab_size=272).save_pretrained(tmp_path)
    write_byte_fallback(tmp_path)
    source = "{% for m in messages %}{{ '[' + m.content + ']' if m.role == 'user' else ' ' + m.content }}{% endfor %}"
    update_json(tmp_path / CONFIG, chat_template=source)
    with load(tmp_path, resident=0, max_context=32) as llm:
        only_a = {llm.tokenizer.token_id("▁a"): 100}
        assert llm.generate("[b]", 2, logit_bias=only_a).text == " a a"
        chat = llm.chat(logit_bias=only_a)
        assert chat.send("b", 2).text == chat.messages[-1]["content"] == "a a"
        assert chat.send("c", 2).prompt_tokens == len(llm.tokenizer.encode("[b] a a[c]"))


@pytest.mark.parametrize("shuffled", [False, True])
def test_kimis_ids_are_those_of_tiktoken(tmp_path, shuffled):
    """Shuffled ranks put a token before its parts, and leave some that no merge reaches."""
    ranks, special = write_tiktoken(tmp_path, shuffled)
    update_json(tmp_path / "config.json", model_type="kimi_k2")
    theirs = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=special)
    checkpoint, rng = Checkpoint.open(tmp_path), random.Random(0)
    ours, whole = checkpoint.tokenizer, "".join(HARD_TEXTS)
    pieces = [whole[start : start + length] for start in range(len(whole)) for length in (1, 2, 5)]
    for text in (*HARD_TEXTS, *("".join(rng.choices(pieces, k=12)) for _ in range(300))):
        assert ours.encode(text) == theirs.encode(text), text
        assert ours.decode(ours.encode(text)) == text
    text = f"[BOS]a <think> b<|reserved_token_{len(ranks) + 255}|><|im_end|>[EOS]"
    assert ours.encode(text) == theirs.encode(text, allowed_special="all")
    assert ours.decode(ours.encode(text)) == "a <think> b"
    assert checkpoint.stop_ids == {special["[EOS]"]}
    assert ChatTemplate(ours.folder, ours.named_tokens).render([], {}) == "[BOS]"


def rank_lines(tokens):
    return "".join(f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))


BYTES = [bytes([byte]) for byte in range(256)]
DAMAGED_RANKS = {
    "empty": ("", {}, "no token for the byte 0x00"),
    "a byte is missing": (rank_lines(BYTES[:-1]), {}, "no token for the byte 0xff"),
    "not base64": ("YQ== 0\n<html> 1", {}, "line 2 is '<html> 1'"),
    "no rank": ("YQ==", {}, "line 1 .*base64 and its rank"),
    "a token twice": (rank_lines([*BYTES, b"a"]), {}, "no token has rank 97"),
    "a huge rank": (rank_lines(BYTES) + f"YWI= {2**70}", {}, "no token has rank 256"),
    "a pointer": ("version https://git-lfs.github.com/spec/v1", {}, "git lfs pull"),
    "a huge file": ("\n" * (2**23 + 1), {}, "the limit is 8"),
    "a long token": (rank_lines([*BYTES, b"a" * 2**15]), {}, "too long.*32,768 in one"),
    "cut short": (rank_lines(BYTES), {"added_tokens_decoder": {600: token("<s>")}}, "'<s>' has id 600.*256 ranks"),
    "an id of a rank": (rank_lines(BYTES), {"added_tokens_decoder": {5: token("<s>")}}, "'<s>' has id 5"),
    "a special token twice": (rank_lines(BYTES), numbered(token("<s>"), token("<s>")), "token 259 is '<s>'"),
    "a name without an id": (rank_lines(BYTES), {"eos_token": "[EOS]"}, "eos_token is .*gives no id"),
}


@pytest.mark.parametrize(("text", "settings", "message"), DAMAGED_RANKS.values(), ids=DAMAGED_RANKS)
def test_damaged_ranks_are_refused(tmp_path, text, settings, message):
    (tmp_path / "tiktoken.model").write_text(text)
    update_json(tmp_path / "config.json", model_type="kimi_k2")
    update_json(tmp_path / CONFIG, tokenizer_class="TikTokenTokenizer", **settings)
    with pytest.raises(CheckpointError, match=f"tiktoken.model.*{message}"):
        Checkpoint.open(tmp_path)


def test_ranks_of_another_class_are_not_split_by_kimis_pattern(tmp_path):
    write_tiktoken(tmp_path)
    update_json(tmp_path / "config.json", model_type="deepseek_v3")
    update_json(tmp_path / CONFIG, tokenizer_class="OtherTokenizer")
    assert Checkpoint.open(tmp_path).tokenizer is None
