"""Our families' published templates, as llama.cpp keeps them, on the conversations that agents send."""

import functools
import itertools
import json
import re

import pytest
import tokenizers
from support.chat_templates import assistant, result, tool, user
from support.checkpoints import update_json, write_byte_tokenizer
from support.llama_cpp_converter import llama_cpp_source

from jax_moe_offload.checkpoint import Tokenizer
from jax_moe_offload.conversation.album import MARK
from jax_moe_offload.conversation.chat_formats import format_of
from jax_moe_offload.conversation.chat_formats.scanner import read_whole
from jax_moe_offload.conversation.chat_formats.turn import Expected, Turn
from jax_moe_offload.conversation.efforts import EFFORTS, reasoning_variables
from jax_moe_offload.conversation.history import Unfinished
from jax_moe_offload.conversation.markers import CUT
from jax_moe_offload.conversation.messages import checked_tools
from jax_moe_offload.conversation.prompter import Prompter
from jax_moe_offload.conversation.responder import Responder
from jax_moe_offload.engine.constraint import GrammarCompiler
from jax_moe_offload.engine.sampling import Sampling
from jax_moe_offload.generation import ArgumentsDelta, ContentDelta, ReasoningDelta

# With whether each shows the reasoning of a turn that is under way.
WITH_TOOLS = {
    "GLM-4.6": True,
    "GLM-4.7-Flash": True,
    "Kimi-K2-Instruct": False,
    "Kimi-K2-Thinking": True,
    "moonshotai-Kimi-K2": False,
    "MiniMax-M2": True,
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": True,
    "Qwen-QwQ-32B": False,
    "Qwen-Qwen2.5-7B-Instruct": False,
    "Qwen-Qwen3-0.6B": True,
    "Qwen3-Coder": False,
    "Qwen3.5-4B": True,
    "deepseek-ai-DeepSeek-V3.1": False,
    "deepseek-ai-DeepSeek-V4-Flash-0731": True,
    "google-gemma-4-31B-it": True,
    "ibm-granite-granite-3.3-2B-Instruct": False,
    "ibm-granite-granite-4.0": False,
    "mistralai-Ministral-3-14B-Reasoning-2512": True,  # Mistral Small 4's format
    "mistralai-Mistral-Nemo-Instruct-2407": False,  # Mixtral's, with tools
    "openai-gpt-oss-120b": True,
    "poolside-Laguna-S-2.1": True,
    "poolside-Laguna-XS-2.1": True,
    "thinkingmachines-Inkling-2-Small": True,
}
ONLY_REASONING = (
    *("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "llama-cpp-deepseek-r1"),
    *("deepseek-ai-DeepSeek-V3.2", "NVIDIA-Nemotron-Nano-v2"),
)
ALL = *WITH_TOOLS, *ONLY_REASONING, "GigaChat3-10B-A1.8B", "GigaChat3.1-10B-A1.8B"
REASONING = *(name for name, shows in WITH_TOOLS.items() if shows), "deepseek-ai-DeepSeek-V3.1", *ONLY_REASONING

TOOLS = [tool("balance", ["account"], account={"type": "string"})]
OPENING = [{"role": "system", "content": "Rules"}, user("Question")]
CALLING = assistant("", "Plan", [("balance", {"account": "savings"}), ("balance", {"account": "current"})])
RESULTS = [result("9000 pounds", 0), result("12 pounds", 1)]
REMINDER = {"role": "system", "content": "Reminder"}
THINKING = reasoning_variables(reasons=True)


@pytest.fixture(scope="module")
def responders(tmp_path_factory):
    templates = llama_cpp_source() / "models/templates"

    @functools.cache
    def get(name):
        """Its tokenizer has a token for each byte, and for each marker that the template writes."""
        folder, source = tmp_path_factory.mktemp("template"), (templates / f"{name}.jinja").read_text()
        write_byte_tokenizer(folder)
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_tokens([marker for marker in format_of(source).all_markers if marker in source])
        tokenizer.save(str(folder / "tokenizer.json"))
        update_json(folder / "tokenizer_config.json", chat_template=source, bos_token="<s>", eos_token="</s>")
        return Responder(Prompter(Tokenizer(folder / "tokenizer.json"), 2**14), takes_snapshots=False)

    return get


def request_of(responder, messages, tools=None, variables=THINKING, **sampling):
    return responder.request(*responder.conversation(messages, tools, variables), True, Sampling(**sampling))


def prompt_of(responder, messages, tools=TOOLS, variables=THINKING):
    return responder.prompter.tokenizer.decode(request_of(responder, messages, tools, variables).prompt)


def events_of(responder, request, answer):
    """What a client is sent, if the model writes `answer`."""
    text, parser = request.new_text(), request.new_parser()
    pieces = [(text.add(token), None) for token in responder.prompter.encoder.encode(answer)]
    return [event for piece in [*pieces, (text.finish(), True)] for event in parser.feed(*piece)[1]]


def parts_of(responder, request, answer):
    """Its reasoning and its content."""
    events = events_of(responder, request, answer)
    return tuple("".join(e.text for e in events if isinstance(e, kind)) for kind in (ReasoningDelta, ContentDelta))


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_results_follow_their_calls_and_a_reminder_keeps_the_turns_reasoning(responders, name):
    orders = itertools.permutations([*RESULTS, REMINDER])
    (prompt,) = {prompt_of(responders(name), [*OPENING, CALLING, *order]) for order in orders}
    assert re.findall(r"savings|current\b(?! knowledge)|\d+ pounds|Reminder(?!:)", prompt) in (
        ["savings", "current", "9000 pounds", "12 pounds", "Reminder"],
        ["savings", "9000 pounds", "current", "12 pounds", "Reminder"],
    )
    assert "Rules" in prompt and "Question" in prompt and ("Plan" in prompt) == WITH_TOOLS[name]


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_an_interrupted_turn_is_shown_whole(responders, name):
    messages = [*OPENING, CALLING, RESULTS[1], user("Stop"), user("Please"), assistant("Done"), assistant("Yes")]
    prompt = prompt_of(responders(name), [*messages, REMINDER, user("Next")])
    words = "(no result)", "12 pounds", "Stop", "Please", "Done", "Yes", "Next"
    assert sorted(words, key=prompt.index) == list(words)


@pytest.mark.parametrize("reasons", [False, True])
@pytest.mark.parametrize("name", ALL)
def test_unfinished_content_goes_on(responders, name, reasons):
    responder, variables = responders(name), reasoning_variables(reasons=reasons)
    histories = [(OPENING, None), *([([*OPENING, CALLING, *RESULTS], TOOLS)] if name in WITH_TOOLS else [])]
    for (history, tools), reasoning in itertools.product(histories, ("", "Hmm")):
        messages = [*history, assistant("One, two,", reasoning)]
        prompt = prompt_of(responder, messages, tools, variables)
        assert prompt.startswith(prompt_of(responder, history, tools, variables)) and prompt.endswith("One, two,")
        assert parts_of(responder, request_of(responder, messages, tools, variables), " three") == ("", " three")


def test_an_image_does_not_change_how_an_unfinished_answer_is_written(responders):
    prompter, mark = responders("Qwen-Qwen3-0.6B").prompter, "\udbfeab:3\udbfe"
    assert MARK.fullmatch(mark)
    for question in ("Question", mark):
        conversation = prompter.adapt([user(question)], [], THINKING)._replace(unfinished=Unfinished("Hmm", "One"))
        assert prompter.render(conversation).prefill.text == "<think>\nHmm\n</think>\n\nOne"


@pytest.mark.parametrize("name", REASONING)
def test_unfinished_reasoning_goes_on(responders, name):
    responder = responders(name)
    end = (
        "<|end|><|start|>assistant<|channel|>final<|message|>" if "oss" in name else responder.prompter.format.end_think
    )
    tagged = [assistant("<think>\nLet me")] if end == "</think>" else []
    for last in (assistant("", "Let me"), *tagged):
        assert prompt_of(responder, [*OPENING, last], None).endswith("Let me")
        assert parts_of(responder, request_of(responder, [*OPENING, last]), f" see{end}Yes") == (" see", "Yes")


@pytest.mark.parametrize("name", ALL)
def test_a_schema_holds_an_answer_from_where_it_was_begun(responders, name):
    responder, schema = responders(name), {"properties": {"a": {"const": 7}}, "required": ["a"], "type": "object"}
    tokenizer = responder.prompter.tokenizer
    request = request_of(responder, [*OPENING, assistant('{"a":')], json_schema=schema)
    constraint = GrammarCompiler(tokenizer, 288).compile(*request.grammar, ())
    constraint.skip(request.prefill_ids)
    for token in tokenizer.encode("7}"):
        constraint.accept(token)
    assert json.loads('{"a":' + parts_of(responder, request, "7}")[1]) == {"a": 7}
    with pytest.raises(ValueError, match="allows no token"):
        constraint.accept(tokenizer.token_id("7"))


@pytest.mark.parametrize("name", [name for name in WITH_TOOLS if re.search("V4|granite-4|Minis|Laguna|Inkling", name)])
def test_the_calls_that_a_template_writes_fit_the_grammar_and_are_read_back(responders, name):
    responder = responders(name)
    opening, whole = (
        responder.prompter.render(responder.conversation(messages, TOOLS, THINKING)[0]).text.replace(CUT, "")
        for messages in (OPENING, [*OPENING, CALLING, *RESULTS])
    )
    answer = whole.removeprefix(opening)
    answer = re.match(r".*current.*?(</tool_call>|tool_calls>|<\|end_message\|>|}(?=</s>))", answer, re.DOTALL)[0]
    request = request_of(responder, OPENING, [{**TOOLS[0], "function": TOOLS[0]["function"] | {"strict": True}}])
    constraint = GrammarCompiler(responder.prompter.tokenizer, 288).compile(*request.grammar, ())
    for token in responder.prompter.encoder.encode(answer):
        constraint.accept(token)
    arguments = "".join(e.text for e in events_of(responder, request, answer) if isinstance(e, ArgumentsDelta))
    assert arguments.replace(" ", "") == '{"account":"savings"}{"account":"current"}'


def test_mimos_values_keep_their_newlines_and_its_calls_need_none_between_them():
    """llama.cpp has no copy of its template, whose instructions show an example like this."""
    chat_format = format_of("<function=f>\n<parameter=example_parameter_1>value_1</parameter>")
    call = "<tool_call>\n<function=balance>\n<parameter=account>\n a\n</parameter>\n</function>\n</tool_call>"
    turn = Turn(Expected(tools=checked_tools(TOOLS)))
    read_whole(2 * call, lambda scanner: chat_format.read(scanner, turn))
    assert [json.loads(call.arguments) for call in turn.calls] == 2 * [{"account": "\n a\n"}]


def test_the_switch_for_reasoning_sets_an_effort_where_a_template_has_nothing_else(responders):
    responder = responders("thinkingmachines-Inkling-2-Small")
    prompts = (prompt_of(responder, OPENING, None, reasoning_variables(reasons=own)) for own in (False, True))
    assert [re.search(r"effort level: ([\d.]+)", prompt)[1] for prompt in prompts] == ["0", "0.9"]


def test_gpt_oss_is_given_only_the_efforts_that_it_knows(responders):
    prompts = (prompt_of(responders("openai-gpt-oss-120b"), OPENING, None, reasoning_variables(e)) for e in EFFORTS)
    assert [re.search(r"Reasoning: (\w+)", prompt)[1] for prompt in prompts] == 3 * ["low"] + ["medium"] + 3 * ["high"]
