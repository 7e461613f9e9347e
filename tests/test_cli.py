"""The `jax-moe-offload` command and the decode example, as a user runs them."""

import io
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from checkpoints import small_model, update_json, write_byte_tokenizer

from jax_moe_offload import native
from jax_moe_offload.cli import COMMANDS, main
from jax_moe_offload.cli.output import printable
from jax_moe_offload.generation import load
from jax_moe_offload.placement import Trace


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    small_model().save_pretrained(folder)
    write_byte_tokenizer(folder)
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
    update_json(folder / "tokenizer_config.json", chat_template=template)
    return folder


def start_python(*arguments, **options):
    return subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


@pytest.fixture
def long_answer(folder):
    flags = f"--model={folder}", "--prompt=Hi", "--slots=9", "--max_new_tokens=60000", "--max_context=60000"
    with start_python("-m", "jax_moe_offload", "generate", *flags) as process:
        try:
            assert process.stdout.read(20)
            yield process
        finally:
            process.kill()


def test_text_goes_to_stdout_without_control_characters(folder, capsys):
    with load(folder, resident=0.5) as llm:
        text = llm.generate("Hello", 99, 1.0, seed=3).text
    flags = ["--prompt=Hello", "--max_new_tokens=99", "--temperature=1", "--seed=3", "--resident=0.5"]
    assert main(["generate", f"--model={folder}", *flags]) == 0
    out, err = capsys.readouterr()
    controls = {chr(code) for code in (*range(32), *range(127, 160))} - {"\n", "\t"}
    assert controls & set(text)
    assert out == "".join(character for character in text if character not in controls) + "\n"
    assert re.search(r"Loading.*Compiling.*99 new tokens at [\d.]+ tokens/s; hit rate [\d.]+%; \d+ swaps\n$", err, re.S)


def test_ids_in_ids_out_and_a_trace(folder, tmp_path, capsys):
    flags = ["--token_ids=5,17,2", "--max_new_tokens=99", "--max_context=10", "--slots=4"]
    assert main(["generate", f"--model={folder}", f"--record_trace={tmp_path}/a trace.npz", *flags]) == 0
    out, err = capsys.readouterr()
    assert re.fullmatch(r"(\d+,){7}\d+\n", out)
    assert "warning: the answer was cut at --max_context=10" in err
    trace = Trace.load(tmp_path / "a trace.npz")
    assert trace.experts.shape == (10, 3, 3)
    assert trace.decode.tolist() == [False] * 3 + [True] * 7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("genrate", "'genrate' is not a command"),
        ("generate --prompt=a", "--model is missing"),
        ("generate --model={folder}", "give one of --prompt"),
        ("generate --model={folder} --prompt=two words", "unexpected argument 'words'"),
        ("generate --model={folder} --promt=a", "promt"),
        ("generate --model={folder} --token_ids=1,x", "--token_ids=1,x"),
        ("generate --model={folder}/absent --prompt=a", "neither a folder nor a Hub id"),
        ("generate --model={folder} --prompt=a --slots=many", "--slots=many"),
        ("generate --model={folder} --prompt=a --resident=50", "resident=50"),
        ("generate --model={folder} --prompt=a --resident=0.5 --slots=3", "slots"),
        ("generate --model={folder} --prompt=a --policy=best", "'best'"),
        ("generate --model={folder} --prompt=a --host=tape", "'tape'"),
        ("generate --model={folder} --prompt=a --top_p=2", "top_p=2"),
        ("generate --model={folder} --prompt=a --gpu_memory=1KiB", "raise gpu_memory to"),
        ("generate --model={folder} --prompt=a --record_trace={folder}/absent/t.npz", "cannot be written"),
        ("generate --model={folder} --prompt=a --quantize=int3", "int8|int4"),
        ("chat", "--model is missing"),
        ("chat --model={folder} --temperature=-1", "temperature=-1"),
        ("plan --model={folder} --gpu_memory=1KiB", "raise gpu_memory to"),
        ("plan --model={folder} --max_context=0", "max_context=0"),
        ("bench --model={folder} --resident=1,2", "--resident=1,2"),
        ("bench --model={folder} --parts=decode,speed", "'speed'"),
        ("bench --model={folder} --peers=vllm", "'vllm'"),
        ("bench --model={folder} --experts_only --peers=lru", "--peers=numpy"),
        ("bench --model={folder} --trace={folder}/absent.npz", "absent.npz"),
    ],
)
def test_a_mistake_prints_one_line(folder, capsys, arguments, message):
    assert main([argument.format(folder=folder) for argument in arguments.split()]) != 0
    out, err = capsys.readouterr()
    assert not out
    assert message in err
    assert err.count("\n") == 1


def test_a_build_without_cuda_prints_one_line(folder, capsys, monkeypatch):
    def refuse(device):
        raise RuntimeError("jax_moe_offload was built without CUDA")

    monkeypatch.setattr(native, "backend_for", refuse)
    assert main(["generate", f"--model={folder}", "--prompt=a"]) == 1
    assert capsys.readouterr().err.endswith("jax-moe-offload: jax_moe_offload was built without CUDA\n")


def test_plan_needs_only_a_config_and_neither_the_card_nor_the_ram(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5_moe", "num_experts": 4096}))

    def plan(*flags):
        assert main(["plan", f"--model={tmp_path}", "--gpu_memory=200GiB", f"--json={tmp_path}/plan.json", *flags]) == 0
        return json.loads((tmp_path / "plan.json").read_text())

    plain, packed, offloaded = plan(), plan("--quantize=int4"), plan("--host=offloaded")
    assert 0 <= 200 * 2**30 - plain["device_bytes"] < plain["pool"]["record_bytes"] == 6 * 2**20
    assert plain["ram_bytes"] == 960 * 2**30 > offloaded["ram_bytes"]
    assert packed["pool"]["slots"] > 3.4 * plain["pool"]["slots"]
    assert re.search(
        r"dense weights.*cache.*scratch.*staging.*slots.*RAM in all +960GiB", capsys.readouterr().out, re.S
    )


def test_chat_answers_each_line_and_can_start_afresh(folder, capsys, monkeypatch):
    with load(folder) as llm:
        chat = llm.chat("Be brief")
        first, second = (printable(chat.send(text, 9).text) for text in ("Hi", "Grüße"))
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n\nGrüße\n/reset\nHi\n"))
    assert main(["chat", f"--model={folder}", "--system=Be brief", "--max_new_tokens=9"]) == 0
    assert capsys.readouterr().out == f"{first}\n{second}\n{first}\n"


def test_ctrl_c_ends_a_chats_answer_and_not_the_chat(folder):
    flags = f"--model={folder}", "--max_new_tokens=3000", "--temperature=1", "--seed=0"
    with start_python("-m", "jax_moe_offload", "chat", *flags, stdin=subprocess.PIPE) as process:
        try:
            process.stdin.write(b"Hi\n")
            process.stdin.flush()
            assert process.stdout.read(5)
            process.send_signal(signal.SIGINT)
            _, err = process.communicate(b"Go on\n", timeout=300)
        finally:
            process.kill()
    assert process.returncode == 0
    assert re.search(rb"\(interrupted\).* written at", err, re.S)


def test_compiled_programs_are_kept_for_a_second_start_where_the_user_says(folder, tmp_path):
    inherited = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
    ours = inherited | {"XDG_CACHE_HOME": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}

    def programs_after(environment):
        arguments = "-m", "jax_moe_offload", "generate", f"--model={folder}", "--prompt=a", "--max_new_tokens=1"
        with start_python(*arguments, env=environment) as process:
            process.communicate()
        assert process.returncode == 0
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/jit_chunk*-cache")}

    first = programs_after(ours)
    assert [path.parent.name for path in first] == ["jax-moe-offload"]
    assert programs_after(ours) == first
    added = programs_after(ours | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "theirs")}).keys() - first
    assert [path.parent.name for path in added] == ["theirs"]


def test_help_lists_every_command(capsys):
    assert main(["--help"]) == 0
    assert re.findall(r"^  (\w+) +\w", capsys.readouterr().out, re.M) == list(COMMANDS)


def test_a_commands_help_has_only_its_flags(capsys):
    assert main(["generate", "--help"]) == 0
    flags = set(re.findall(r"^  --(\w+)", capsys.readouterr().out, re.M))
    assert {"model", "prompt", "gpu_memory", "policy"} <= flags
    assert not {"lag", "json", "verbosity", "helpfull"} & flags


def test_importing_defines_no_flags_and_needs_no_torch():
    script = (
        "import sys, jax, flax.nnx, absl.flags; before = set(absl.flags.FLAGS); import jax_moe_offload.cli.generate;"
        "print(set(absl.flags.FLAGS) - before, {'torch', 'transformers'} & set(sys.modules))"
    )
    assert start_python("-c", script).communicate()[0] == b"set() set()\n"


def test_ctrl_c_ends_an_answer_promptly(long_answer):
    long_answer.send_signal(signal.SIGINT)
    _, err = long_answer.communicate(timeout=10)
    assert long_answer.returncode == 130
    assert b"Traceback" not in err


def test_a_reader_that_leaves_is_no_error(long_answer):
    long_answer.stdout.close()
    assert long_answer.wait(timeout=10) == 141
    assert b"Error" not in long_answer.stderr.read()


def test_the_decode_example_gives_the_same_tokens_at_any_budget():
    example = Path(__file__).parents[1] / "examples" / "decode_loop.py"
    few, every = (start_python(example, f"--resident={share}").communicate()[0].splitlines() for share in (0.25, 1))
    assert few[0] == every[0]
    assert re.search(rb"hit rate \d\d\.\d%; [1-9]\d* swaps", few[1])
    assert b"hit rate 100.0%; 0 swaps" in every[1]
