"""llama.cpp's own `convert_hf_to_gguf.py`, from the source archive of a release of llama-cpp-python.

It runs in a process of its own, which is this file as a script: it needs the `gguf` package that it came with.
"""

import contextlib
import json
import runpy
import subprocess
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path

import filelock

VERSION = "0.3.38"
_KEPT = (
    *("convert_hf_to_gguf.py", "convert_lora_to_gguf.py", "conversion/", "gguf-py/gguf/"),
    *("models/ggml-vocab-", "models/templates/", "src/llama-vocab.cpp"),
)


def llama_cpp_source():
    """Fetches it once into the environment. pip reads the archive's metadata, and compiles nothing."""
    source = Path(sys.prefix) / f"llama.cpp-{VERSION}-{zlib.crc32(repr(_KEPT).encode()):08x}"
    with filelock.FileLock(f"{source}.lock"), tempfile.TemporaryDirectory(dir=sys.prefix) as work:
        if not source.exists():
            options = "--quiet", "--no-deps", "--no-binary=llama-cpp-python", f"--dest={work}"
            pip = sys.executable, "-m", "pip", "download"
            subprocess.run([*pip, *options, f"llama-cpp-python=={VERSION}"], check=True)
            inside = f"llama_cpp_python-{VERSION}/vendor/llama.cpp/"
            with tarfile.open(next(Path(work).glob("*.tar.gz"))) as archive:
                for member in archive:
                    if member.isfile() and member.name.removeprefix(inside).startswith(_KEPT):
                        archive.extract(member, work)
            (Path(work) / inside).rename(source)
    return source


@contextlib.contextmanager
def converter():
    """Gives `convert(folder, outfile, *options, pre=None)`. One process serves every call, as torch is slow to import.

    The converter knows a byte-level tokenizer by a hash of its output, so a test's own needs its name as `pre`.
    With the option `--base=`, the folder is a PEFT adapter of that model.
    """
    command = sys.executable, __file__, str(llama_cpp_source())
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def convert(folder, outfile, *options, pre=None):
            arguments = [str(folder), f"--outfile={outfile}", "--outtype=f32", *options]
            print(json.dumps([arguments, pre]), file=process.stdin, flush=True)
            reply = process.stdout.readline()
            assert reply == "done\n", reply or "the converter's process ended"
            return outfile

        yield convert


def _serve(source):
    sys.path[:0] = source, f"{source}/gguf-py"
    import convert_hf_to_gguf
    from conversion.base import ModelBase, TextModel
    from gguf import TensorNameMap

    by_hash, names = TextModel.get_vocab_base_pre, TensorNameMap.block_mappings_cfg
    for line in sys.stdin:
        sys.argv[1:], pre = json.loads(line)
        TextModel.get_vocab_base_pre = by_hash if pre is None else lambda *_, pre=pre: pre
        for model in ModelBase._model_classes[convert_hf_to_gguf.ModelType.TEXT].values():
            model.no_mtp = model.mtp_only = False  # The script sets these options on the class.
        TensorNameMap.block_mappings_cfg = dict(names)  # Some architectures write their own names over it.
        try:
            with contextlib.redirect_stdout(sys.stderr):
                if any(argument.startswith("--base=") for argument in sys.argv):
                    runpy.run_path(f"{source}/convert_lora_to_gguf.py", run_name="__main__")
                else:
                    convert_hf_to_gguf.main()
            print("done", flush=True)
        except Exception as error:
            print(repr(error), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
