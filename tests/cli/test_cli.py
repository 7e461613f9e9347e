"""The `jax-moe-offload` command and the decode example, as a user runs them."""

import contextlib
import io
import json
import os
import re
import signal
import subprocess
import sys
import time

import jax
import pytest
from support import ROOT
from support.checkpoints import small_model, update_json, write_byte_tokenizer

from jax_moe_offload import native
from jax_moe_offload.cli import COMMANDS, main
from jax_moe_offload.cli.output import printable
from jax_moe_offload.generation import load
from jax_moe_offload.placement import Profile, Trace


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


def test_several_devices_give_the_text_of_one(folder, shared_model, monkeypatch, capsys):
    expected = ",".join(map(str, shared_model.generate([5, 17, 2], 20).token_ids))
    monkeypatch.undo()
    devices = f"--devices={min(3, jax.local_device_count())}"
    assert (
        main(["generate", f"--model={folder}", "--token_ids=5,17,2", "--max_new_tokens=20", "--slots=2", devices]) == 0
    )
    assert capsys.readouterr().out == expected + "\n"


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
        ("generate --model={folder} --prompt=a --prompt_file=-", "give one of --prompt"),
        ("generate --model={folder} --prompt_file={folder}/absent.txt", "absent.txt cannot be read"),
        ("generate --model={folder} --prompt_file={folder}/model.safetensors", "give a UTF-8 text file"),
        ("generate --model={folder} --prompt_file=/dev/null", "the prompt is empty"),
        ("generate --model={folder} --prompt_file=/dev/zero", "which is the limit"),
        ("generate --model={folder} --prompt=a --save_profile={folder}", "cannot be written"),
        ("generate --model={folder} --prompt=a --revision=v2", "revision='v2'"),
        ("generate --model={folder} --prompt=a --devices=99", "--devices=99 is more than"),
        ("chat --model={folder} --revision=v2", "revision='v2'"),
        ("plan --model={folder} --revision=v2", "revision='v2'"),
        ("plan --model={folder} --ram=much", "ram='much'"),
        ("plan --model={folder} --ram=1KiB", "of RAM"),
        ("chat", "--model is missing"),
        ("chat --model=qwen3.8-flash-next:IQ3_S", "has no weights, and is only for plan and bench"),
        ("generate --model=gpt-oss-20b --prompt=a", "has no weights"),
        ("serve --model=gpt-oss-20b", "has no weights"),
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
    assert plain["ram_bytes"] - plain["snapshot_bytes"] - plain["prefix_bytes"] == 960 * 2**30 > offloaded["ram_bytes"]
    assert packed["pool"]["slots"] > 3.4 * plain["pool"]["slots"]
    assert re.search(
        r"dense weights.*cache.*scratch.*staging.*slots.*RAM in all +972GiB", capsys.readouterr().out, re.S
    )


def test_chat_answers_each_line_and_can_start_afresh(folder, capsys, monkeypatch):
    with load(folder) as llm:
        chat = llm.chat("Be brief", temperature=0.8, seed=1)  # The checkpoint does not say whether to sample.
        first, second = (printable(chat.send(text, 9).text) for text in ("Hi", "Grüße"))
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n\nGrüße\n/reset\nHi\n"))
    assert main(["chat", f"--model={folder}", "--system=Be brief", "--max_new_tokens=9", "--seed=1"]) == 0
    assert capsys.readouterr().out == f"{first}\n{second}\n{first}\n"


def stream_of(data, encoding="utf-8", errors="strict"):
    return io.TextIOWrapper(io.BytesIO(data), encoding, errors, write_through=True)


@pytest.fixture
def shared_model(folder, monkeypatch):
    """Lets several commands use one load, and so one compilation."""
    with load(folder, resident=0.5) as llm:
        llm.reuse_prefixes = False
        for command in ("generate", "chat"):
            monkeypatch.setattr(f"jax_moe_offload.cli.{command}.load", lambda *_, **__: contextlib.nullcontext(llm))
        yield llm


def test_a_prompt_is_the_same_from_a_flag_a_file_or_stdin(folder, shared_model, tmp_path, capsys, monkeypatch):
    text = "Grüße\naus Köln\n"
    expected = printable(shared_model.generate(text, 9).text) + "\n"
    (tmp_path / "prompt.txt").write_text(text, "utf-8-sig")
    for flags in ([f"--prompt={text}"], [f"--prompt_file={tmp_path}/prompt.txt"], ["--prompt_file=-"], []):
        monkeypatch.setattr(sys, "stdin", stream_of(text.encode("utf-8-sig")))
        saving = f"--save_profile={tmp_path}/profile.json"
        assert main(["generate", f"--model={folder}", "--max_new_tokens=9", saving, *flags]) == 0
        out, err = capsys.readouterr()
        assert out == expected and f"prompt of {len(text.encode())} tokens" in err
    assert Profile.load(tmp_path / "profile.json").scores == pytest.approx(shared_model.pool.policy.scores(), abs=1e-4)


@pytest.fixture
def typing(folder, shared_model, tmp_path, monkeypatch, capsys):
    """Runs `chat` on lines as if they were typed, and gives what it printed."""

    def run(*lines):
        monkeypatch.setattr(sys, "stdin", stdin := io.StringIO("\n".join(lines)))
        stdin.isatty = lambda: True
        assert main(["chat", f"--model={folder}", "--system=Be brief", "--max_new_tokens=5", "--temperature=0"]) == 0
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return run


def saved(name):
    with open(name, encoding="utf-8") as file:
        return [message["content"] for message in json.load(file)["messages"] if message["role"] != "assistant"]


def test_a_chat_goes_on_from_its_file_and_without_what_was_undone(typing, shared_model, tmp_path):
    err = typing("Hi", "/no_think", "/undo", "Grüße", "/save a b", "/exit", "Never").err
    assert saved("a b") == ["Be brief", "Hi", "Grüße"]
    assert err.count(" written at ") == 3 and "(took back: /no_think)" in err
    messages = [*json.loads((tmp_path / "a b").read_bytes())["messages"], {"role": "user", "content": "More"}]
    out, err = typing("/load a b", "More", "/save")
    assert out == printable(shared_model.respond(messages, max_new_tokens=5).text) + "\n" and "(loaded 2 turns)" in err
    assert saved("a b") == ["Be brief", "Hi", "Grüße", "More"]


def test_saving_over_a_loaded_file_keeps_its_reasoning_by_any_path(typing, tmp_path):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes", "reasoning_content": "Hm"}]
    (path := tmp_path / "from the page").write_text(json.dumps({"messages": messages}))
    assert "(saved 2 turns" in typing(f"/load {path.name}", "More", f"/save {path}").err
    assert json.loads(path.read_bytes())["messages"][:2] == messages


def test_a_command_that_fails_says_why_and_loses_nothing(typing, tmp_path):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "odd").write_text('{"messages": [{"role": "user", "content": 1}]}')
    failures = {
        "/save": "needs a file's name",
        "/save notes": "notes exists",
        "/save no/where": "cannot save the conversation",
        "/load notes": "cannot load notes",
        "/load odd": "messages[0].content",
        "/load absent": "cannot read the conversation",
    }
    err = typing("/undo", "Hi", *failures, "/save kept", "/reset", "/save kept").err
    assert all(cause in err for cause in (*failures.values(), "nothing to undo", "kept exists"))
    assert (tmp_path / "notes").read_text() == "mine" and saved("kept") == ["Be brief", "Hi"]


def test_a_full_chat_drops_its_oldest_turns_and_still_saves_them(typing, shared_model, monkeypatch):
    monkeypatch.setattr(type(shared_model.plan), "max_context", 200)
    lines = [letter * 30 for letter in "abcde"]
    err = typing(*lines, "x" * 200, "/save all").err
    used = list(map(int, re.findall(r"context (\d+) of 200, \d+%", err)))
    assert len(used) == 5 and used[0] == len(f"<system>Be brief<user>{lines[0]}<assistant>") + 5
    assert used != sorted(used) and "dropped the oldest 2 turns" in err and "cut at --max_context" not in err
    assert "max_context is 200" in err and saved("all") == ["Be brief", *lines]


def test_a_chat_is_the_same_in_any_encoding(folder, tmp_path, capsys, monkeypatch):
    def chat(stdin, encoding):
        monkeypatch.setattr(sys, "stdin", stdin)
        monkeypatch.setattr(sys, "stdout", stream_of(b"", encoding))
        flags = "--max_new_tokens=40", "--temperature=1", "--seed=0", f"--save_profile={tmp_path}/profile.json"
        return main(["chat", f"--model={folder}", *flags]), sys.stdout.buffer.getvalue()

    status, answer = chat(stream_of("Grüße\n".encode("utf-8-sig")), "utf-8")
    assert status == 0 and max(answer.decode()) > "\xff"
    assert f"({len('<user>Grüße<assistant>'.encode())} tokens read" in capsys.readouterr().err
    assert Profile.load(tmp_path / "profile.json").scores.any()
    latin = "Grüße\n".encode("latin-1")
    assert chat(stream_of(latin, "latin-1"), "latin-1") == (0, answer.decode().encode("latin-1", "replace"))
    assert chat(stream_of(latin, errors="surrogateescape"), "utf-8") == (1, b"")
    assert "the input is not utf-8 text" in capsys.readouterr().err


def test_ctrl_c_while_jax_is_imported():
    with start_python("-X", "importtime", "-m", "jax_moe_offload", "plan", "--model=gpt-oss-20b") as process:
        assert any(b" jax" in line and b"jax_moe" not in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=60)
    assert (process.returncode, out) == (130, b"")
    assert err.endswith(b"interrupted\n") and b"Traceback" not in err


def test_ctrl_c_that_lands_in_a_finalizer_is_not_lost():
    script = """
import signal, time, weakref
from jax_moe_offload.cli import doctor, main
def run(flags):
    weakref.finalize(set(), signal.raise_signal, signal.SIGINT)
    time.sleep(30)
doctor.run = run
main()
"""
    with start_python("-c", script, "doctor") as process:
        assert process.communicate(timeout=60)[1] == b"jax-moe-offload: interrupted\n"
    assert process.returncode == 130


@pytest.mark.parametrize("caller", ["command", "script"])
def test_ctrl_c_again_and_again_while_compiling(folder, caller):
    """XLA never finishes here, so only a later interrupt can end the process."""
    call = {"command": "jmo.cli.main()", "script": f"jmo.load({str(folder)!r}).generate('a')"}[caller]
    script = f"""
import os, time, jax, jax_moe_offload as jmo
jax.stages.Lowered.compile = lambda *_: (os.write(1, b"compiling"), time.sleep(600))
{call}
"""
    with start_python("-c", script, "generate", f"--model={folder}", "--prompt=a") as process:
        try:
            assert process.stdout.read(9) == b"compiling"
            for _ in range(2 if caller == "command" else 20):
                process.send_signal(signal.SIGINT)
                time.sleep(0.3)
            assert process.wait(timeout=30) == 130
        finally:
            process.kill()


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
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/jit_experts*-cache")}

    first = programs_after(ours)
    assert [path.parent.name for path in first] == ["jax-moe-offload"]
    assert programs_after(ours) == first
    (entry,) = first
    entry.write_bytes(entry.read_bytes()[:100])  # as a full disk leaves it
    first = programs_after(ours)
    assert entry.stat().st_size > 100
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
    example = ROOT / "examples" / "decode_loop.py"
    few, every = (start_python(example, f"--resident={share}").communicate()[0].splitlines() for share in (0.25, 1))
    assert few[0] == every[0]
    assert re.search(rb"hit rate \d\d\.\d%; [1-9]\d* swaps", few[1])
    assert b"hit rate 100.0%; 0 swaps" in every[1]
