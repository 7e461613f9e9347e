"""A request's sampling and length. Every route takes the names that llama-server, Ollama and vLLM have for them."""

import math

from jax_moe_offload.server.exchange import Json, ServedModel
from jax_moe_offload.server.fields import Fields

SEEDS = 2**32
_NUMBERS = "temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty"
_NO_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_LENGTHS = "max_completion_tokens", "max_output_tokens", "max_tokens", "max_new_tokens", "n_predict", "num_predict"
_SAMPLERS = "top_k", "top_p", "min_p", "temperature"

# What this server lacks, with the values that turn each off.
_OFF: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("typical_p", "typ_p", "typical", "tfs_z", "tfs", "length_penalty", "guidance_scale"), (1,)),
    **dict.fromkeys(("mirostat", "mirostat_mode", "xtc_probability", "dry_multiplier", "dynatemp_range"), (0,)),
    **dict.fromkeys(("top_a", "epsilon_cutoff", "eta_cutoff", "smoothing_factor", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("min_tokens", "n_probs", "n_indent"), (0,)),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms", "t_max_prompt_ms"), (0, -1)),
    **dict.fromkeys(("ignore_eos", "use_beam_search", "include_stop_str_in_output", "return_tokens"), (False,)),
    **dict.fromkeys(("penalize_nl", "penalize_newline"), (False,)),
    **dict.fromkeys(("grammar", "lora", "stop_token_ids", "bad_words", "response_fields", "mcp_servers"), ("", [])),
    **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens", "parse_tool_calls"), (True,)),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
}
# Parameters of those features, which have no effect while they are off.
_IDLE = (
    *("mirostat_tau", "mirostat_eta", "xtc_threshold", "dynatemp_exponent", "adaptive_decay", "smoothing_curve"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers", "post_sampling_probs"),
    *("grammar_lazy", "grammar_triggers"),
)


def sampling(body: Fields, model: ServedModel) -> Json:
    """The library's arguments, whose ranges it checks. What the request leaves out follows the server's defaults."""
    given = {name: body.get(name, float) for name in _NUMBERS} | {
        "repetition_penalty": body.get(body.synonym("repetition_penalty", "repeat_penalty"), float),
        "top_k": body.get("top_k", int),
        "stop": _stops(body),
        "logit_bias": _logit_bias(body),
    }
    options = model.sampling | {name: value for name, value in given.items() if value is not None}
    if (seed := body.get("seed", int)) is not None:
        options["seed"] = None if seed == -1 else seed % SEEDS  # llama.cpp's clients send -1 for a random one.
    _refuse_other_samplers(body)
    return options | _penalty_window(body, options, model.llm.plan.max_context)


def max_new_tokens(body: Fields, model: ServedModel, default: int | None = None, least: int = 1) -> int | None:
    """The answer's limit, within the server's cap. None, for which clients send -1, lets it fill the context."""
    name = body.synonym(*_LENGTHS)
    unlimited = (-1, -2) if name.endswith("_predict") else (-1,)  # llama.cpp's -2 is "until the context is full".
    asked = None if body.get(name, int) in unlimited else body.count(name, least, default=default)
    return min((limit for limit in (asked, model.max_new_tokens) if limit is not None), default=None)


def _stops(body: Fields) -> list[object] | None:
    """The stop strings without empty ones, which clients send for a box that was left blank."""
    given = body.get(body.synonym("stop", "stop_sequences"), str, list)
    return None if given is None else [stop for stop in ([given] if isinstance(given, str) else given) if stop != ""]


def _refuse_other_samplers(body: Fields) -> None:
    for name, off in _OFF.items():
        body.only_off(name, *off)
    body.ignore(*_IDLE)
    if (chain := body.get("samplers", list)) and not all(name in chain for name in _SAMPLERS):
        raise body.error("samplers", f"leaves out one of {', '.join(_SAMPLERS)}; turn it off by its own field instead")


def _penalty_window(body: Fields, options: Json, context: int) -> Json:
    """Handles llama.cpp's `repeat_last_n`, the penalties' window. Here that can be only everything or nothing."""
    window = body.count("repeat_last_n", -1, default=-1)
    if 0 < window < context and any(options[name] != neutral for name, neutral in _NO_PENALTIES.items()):
        raise body.error("repeat_last_n", f"is {window}, but penalties here have no window; give -1, or leave it out")
    return _NO_PENALTIES if window == 0 else {}


def _logit_bias(body: Fields) -> dict[int, float] | None:
    """llama-server also takes a list of pairs, and false to forbid a token."""
    given = body.get("logit_bias", dict, list, default={})
    if isinstance(given, list):
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in given):
            raise body.error("logit_bias", "is not valid; give an object from token ids to numbers, or a list of pairs")
        given = {str(token): bias for token, bias in given}
    for key in given:
        if not (key.isdecimal() and len(key) < 10):
            raise body.error("logit_bias", f"has the key {key!r:.40}; give token ids")
    biases = Fields(given, "logit_bias")
    return {int(key): -math.inf if bias is False else biases.require(key, float) for key, bias in given.items()} or None
