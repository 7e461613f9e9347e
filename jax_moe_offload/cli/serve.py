"""Serve a model over HTTP, in OpenAI's and Anthropic's protocols."""

import contextlib
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator

from absl import flags as absl_flags
from absl.flags import FlagValues

from jax_moe_offload.cli import options, output
from jax_moe_offload.engine.sampling import Sampling
from jax_moe_offload.generation import load
from jax_moe_offload.server.settings import ServerSettings


def define_flags(flags: FlagValues) -> None:
    string, integer = absl_flags.DEFINE_string, absl_flags.DEFINE_integer
    integer("port", ServerSettings.port, "The port to listen on. 0 takes any that is free.", flag_values=flags)
    string("bind", ServerSettings.bind, "The address to listen on. Any but loopback needs a key.", flag_values=flags)
    string("api_key", None, "The key that clients must send. By default, $JMO_API_KEY.", flag_values=flags)
    absl_flags.DEFINE_list("cors_origins", "", "The origins of web pages that may call it.", flag_values=flags)
    integer("max_requests", ServerSettings.max_requests, "How many may run or wait. More get a 429.", flag_values=flags)
    string("served_model_name", None, "The model's name for clients. By default, from --model.", flag_values=flags)
    saving = "Keep what the policy learns in this file, and start from it if it exists."
    string("save_profile", None, saving, flag_values=flags)
    warming = "Compile every program before serving. By default, most are compiled while no request runs."
    absl_flags.DEFINE_bool("warm_up", False, warming, flag_values=flags)
    options.define_conversation_flags(flags)
    options.define_load_flags(flags)


def run(flags: FlagValues) -> None:
    try:
        from jax_moe_offload.server.server import Server
    except ModuleNotFoundError as error:
        raise ValueError(f"serve needs {error.name}; run: pip install 'jax-moe-offload[serve]'") from error

    options.claim_gpu_memory()
    model = options.model_with_weights(flags)
    path = os.path.abspath(os.path.expanduser(model))
    name = os.path.basename(path) if os.path.exists(path) else model
    Sampling(**options.sampling_options(flags))  # Otherwise a bad flag would fail every request.
    settings = ServerSettings(
        model=name if flags.served_model_name is None else flags.served_model_name,
        bind=flags.bind,
        port=flags.port,
        api_key=os.environ.get("JMO_API_KEY") if flags.api_key is None else flags.api_key,
        cors_origins=tuple(flags.cors_origins),
        max_requests=flags.max_requests,
        sampling=options.sampling_options(flags),
        reasoning=flags.reasoning,
        max_new_tokens=flags.max_new_tokens,
        save_profile=output.output_path("save_profile", flags.save_profile) if flags.save_profile else None,
    )
    load_options = options.load_options(flags)
    if settings.save_profile and settings.save_profile.exists():
        load_options.setdefault("profile", settings.save_profile)
    loading = True
    with _logging_to_stderr(), Server(settings) as server, output.progress_bars() as bars:

        def progress(stage: str, done: int, total: int) -> None:
            if loading:  # Later it is called for every long prompt.
                bars(stage, done, total)
                server.show_progress(stage, done, total)

        print(f"listening at {server.url}", file=sys.stderr)
        files = {"revision": flags.revision, "chat_template": flags.chat_template}
        with load(model, progress=progress, **files, **load_options) as llm:
            with bars:
                llm.warm_up(wait=flags.warm_up)
            loading = False
            _on_sigterm(server.stop)
            server.offer(llm)
            print(output.printable(f"{llm.plan}\nserving {settings.model} at {server.url}"), file=sys.stderr)
            server.wait()


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("jax_moe_offload.server"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _on_sigterm(stop: Callable[[], None]) -> None:
    """The first SIGTERM calls `stop`, and a second ends the process at once."""

    def handle(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        stop()

    signal.signal(signal.SIGTERM, handle)
