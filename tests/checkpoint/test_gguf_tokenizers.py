"""The tokenizer inside a GGUF, against transformers and llama.cpp."""

import json
import re
import shutil

import huggingface_hub
import pytest
import sentencepiece
import tiktoken
import transformers
from support.checkpoints import (
    GRANITE,
    reference_tokens,
    small_model,
    update_json,
)
from support.convertible import save
from support.llama_cpp_converter import llama_cpp_source
from support.vocabularies import HARD_TEXTS, KIMI_PATTERN, spelled, train_byte_level, write_tiktoken

from jax_moe_offload import load
from jax_moe_offload.checkpoint import Checkpoint, Config
from jax_moe_offload.checkpoint.gguf.header import read_header
from jax_moe_offload.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from jax_moe_offload.checkpoint.gguf.vocabulary import read_stop_ids, read_tokenizer


def assert_same_tokens(ours, theirs, *texts):
    for text in (*HARD_TEXTS, *texts):
        ids = theirs.encode(text)
        assert ours.encode(text) == ids, text
        assert ours.encode(text, add_special_tokens=False) == theirs.encode(text, add_special_tokens=False)
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.checkpoint
def test_granites_tokenizer_and_template_chat_from_the_file_alone(convert, tmp_path):
    folder, theirs = tmp_path / "source", transformers.AutoTokenizer.from_pretrained(GRANITE)
    reference = small_model(num_hidden_layers=1, vocab_size=len(theirs) + 5)
    reference.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(huggingface_hub.hf_hub_download(GRANITE, name), folder)
    path = convert(folder, tmp_path / "granite.gguf")
    shutil.rmtree(folder)
    prompt = theirs.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)["input_ids"]
    with load(path, resident=0.5, max_context=128) as llm:
        assert_same_tokens(llm.tokenizer, theirs, "<|start_of_role|> a<fim_pad>b <|end_of_text|>[PAD49156]")
        assert llm.tokenizer.decode([len(theirs) + 1]) == ""
        answer = llm.chat().send("Hi", 4)
    assert (answer.prompt_tokens, answer.token_ids) == (len(prompt), reference_tokens(reference, prompt, 4))


@pytest.mark.parametrize(
    ("family", "pre", "kind"),
    [
        ("qwen3_moe", "qwen2", "Qwen2Tokenizer"),
        ("qwen3_5_moe", "qwen35", "Qwen3_5Tokenizer"),
        ("olmoe", "olmo", "GPTNeoXTokenizer"),
    ],
)
def test_byte_level_ids_are_those_of_transformers(family, pre, kind, convert, tmp_path):
    save(family, tmp_path, vocab_size=800)
    trained = train_byte_level()
    trained.add_special_tokens(["<|endoftext|>", "<|im_end|>", "<|padding|>"])
    trained.add_tokens(["<think>", "        "])
    trained.save(str(tmp_path / "tokenizer.json"))
    update_json(tmp_path / "tokenizer_config.json", tokenizer_class=kind, eos_token="<|im_end|>")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ours = Checkpoint.open(convert(tmp_path, tmp_path / "model.gguf", pre=pre))
    assert_same_tokens(ours.tokenizer, theirs, "a<think> b<|im_end|>\n")
    assert ours.stop_ids == set(theirs.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"]))


def test_sentencepiece_ids_are_those_of_transformers(convert, tmp_path):
    small_model("mixtral", num_hidden_layers=1, vocab_size=420, bos_token_id=1, eos_token_id=2).save_pretrained(
        tmp_path
    )
    options = dict(model_type="bpe", byte_fallback=True, normalization_rule_name="identity", minloglevel=2)
    with open(tmp_path / "tokenizer.model", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(HARD_TEXTS[2:5]),
            model_writer=file,
            vocab_size=420,
            remove_extra_whitespaces=False,
            **options,
        )
    theirs = transformers.LlamaTokenizer.from_pretrained(tmp_path, add_bos_token=True)
    ours = Checkpoint.open(convert(tmp_path, tmp_path / "model.gguf"))
    assert_same_tokens(ours.tokenizer, theirs, "<s>[INST] Hello [/INST]World</s> a")
    assert ours.stop_ids == {2}


@pytest.mark.parametrize(
    ("family", "stops"),
    [("glm4_moe", ["<|user|>", "<|observation|>"]), ("gpt_oss", [])],
)
def test_stop_ids_and_sampling_defaults(family, stops, convert, tmp_path):
    save(family, tmp_path)
    sampling = dict(do_sample=True, temperature=0.6, top_k=20, top_p=0.95, min_p=0.05, repetition_penalty=1.1)
    update_json(tmp_path / "generation_config.json", **sampling)
    ours = Checkpoint.open(convert(tmp_path, tmp_path / "model.gguf", pre="glm4"))
    assert ours.stop_ids == set(map(ours.tokenizer.token_id, ["<|endoftext|>", "<|return|>", "<|call|>", *stops]))
    assert ours.tokenizer.folder.read_json("generation_config.json") == sampling


def from_metadata(tokens, special, **values):
    """The tokenizer and the text of its stop tokens."""
    values |= dict(tokens=[*tokens, *special], token_type=[1] * len(tokens) + [3] * len(special))
    metadata, size = Config({f"tokenizer.ggml.{key}": value for key, value in values.items()}), len(values["tokens"])
    tokenizer = read_tokenizer(metadata, "model.gguf", size)
    return tokenizer, {values["tokens"][index] for index in read_stop_ids(metadata, tokenizer, size)}


def test_kimis_ids_are_those_of_tiktoken_without_a_list_of_merges(tmp_path):
    ranks, special = write_tiktoken(tmp_path, shuffled=True)
    theirs = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=special)
    ours, stops = from_metadata(list(map(spelled, ranks)), special, model="gpt2", pre="kimi-k2")
    for text in (*HARD_TEXTS, "[BOS]a <think>b<|im_end|>"):
        assert ours.encode(text) == theirs.encode(text, allowed_special="all"), text
    assert stops == {"[EOS]", "[EOT]", "<|im_end|>"}


def test_nemotron_also_stops_at_the_end_of_a_document():
    _, stops = from_metadata("ab", ["<s>", "</s>", "<|im_end|>"], model="gpt2", pre="pixtral", eos_token_id=4)
    assert stops == {"</s>", "<|im_end|>"}


def test_gemma_starts_a_text_even_if_its_file_denies_it():
    ours, _ = from_metadata("ab", ["<bos>"], model="gemma4", bos_token_id=2, add_bos_token=False)
    assert ours.encode("ab") == [2, 0, 1]


@pytest.mark.parametrize(
    ("name", "stops"),
    [("qwen2", {151643, 151645}), ("llama-spm", {2}), ("deepseek-llm", {100001}), ("gemma-4", {1, 50, 106})],
)
def test_published_vocabularies_give_the_ids_that_llama_cpp_recorded_from_transformers(name, stops):
    path = llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf"
    data = path.read_bytes()
    header = read_header(lambda begin, end: data[begin:end], len(data), name)
    tokenizer = read_tokenizer(Config(header.metadata), name, 2**18)
    assert read_stop_ids(Config(header.metadata), tokenizer, 2**18) == stops
    separator = "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        # Llama 2 puts a space before any text, and Mixtral only before one that has none.
        spaced = f" {text}" if text and name == "llama-spm" else text
        assert tokenizer.encode(spaced, add_special_tokens=False) == list(map(int, line.split())), text
        assert tokenizer.decode(list(map(int, line.split()))) == text


@pytest.mark.parametrize(
    ("pre", "case"),
    [
        ("dbrx", "DBRX"),
        ("laguna", "LAGUNA"),
        ("deepseek-llm", "DEEPSEEK_LLM"),
        ("deepseek-v3", "DEEPSEEK3_LLM"),
        ("glm4", "CHATGLM4"),
        ("gpt-4o", "GPT4O"),
        ("minimax-m2", "MINIMAX_M2"),
        ("pixtral", "TEKKEN"),
    ],
)
def test_words_are_split_as_in_llama_cpp(pre, case):
    """transformers has no class for these. Where llama.cpp adapts a pattern, its comment has the original."""
    source = (llama_cpp_source() / "src/llama-vocab.cpp").read_text()
    block = re.search(rf"case LLAMA_VOCAB_PRE_TYPE_{case}:(.*?)\n *}};", source, re.DOTALL)[1]
    literals = re.findall(r'^ *// *(".*")', block, re.MULTILINE) or re.findall(r'^ *(".*")', block, re.MULTILINE)
    ours = PRE_TOKENIZERS[pre]
    theirs = ours._replace(patterns=tuple(map(json.loads, literals)))
    letters = "".join(
        letter for letter in map(chr, range(2**17)) if letter.islower() or letter.isupper() or letter.istitle()
    )
    for text in (*HARD_TEXTS, "".join(f"{chr(code)}a " for code in range(128)), "a".join(letters)):
        assert ours.build().pre_tokenize_str(text) == theirs.build().pre_tokenize_str(text)
