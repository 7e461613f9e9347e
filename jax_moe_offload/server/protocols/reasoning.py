"""How much a request wants the model to reason. Every route takes each protocol's way to say so."""

from typing import NamedTuple

from jax_moe_offload.conversation.efforts import EFFORTS, reasoning_variables
from jax_moe_offload.server.exchange import Json, ServedModel
from jax_moe_offload.server.fields import Fields

_BUDGET_EFFORTS = (1, "none"), (4096, "low"), (16384, "medium")  # for a budget below so many tokens
_BUDGETS = "reasoning_budget_tokens", "thinking_budget_tokens", "reasoning_budget", "thinking_budget"


class _Wish(NamedTuple):
    reasons: bool | None = None
    effort: str | None = None


def template_variables(
    body: Fields, model: ServedModel, own_effort: str | None = None, default_reasons: bool | None = None
) -> Json:
    """The template's variables for reasoning, from whichever fields the request has.

    An on/off field wins over an effort, and without one an effort turns reasoning on. `own_effort` is Messages'
    `output_config.effort`, which never does.
    """
    given = body.get("chat_template_kwargs", dict, default={})
    wishes = _Wish(given.get("enable_thinking")), _plain(body), _openai(body.section("reasoning")), _anthropic(body)
    effort = next((wish.effort for wish in wishes if wish.effort), None)
    reasons = next((wish.reasons for wish in wishes if isinstance(wish.reasons, bool)), None)
    if reasons is None and effort is None:
        reasons = default_reasons
    variables = reasoning_variables(own_effort or effort, reasons)
    body.only("reasoning_format", "auto", "deepseek", why="reasoning always comes apart from the content")
    body.only_off("include_reasoning", True)
    body.ignore("reasoning_control")  # It only enables a route that this server lacks.
    return ({} if variables.get("enable_thinking") else model.variables) | variables | given


def _plain(body: Fields) -> _Wish:
    """Ollama's `think` is a switch or an effort."""
    name = body.synonym("enable_thinking", "think")
    switch, budget = body.get(name, bool, str), _budget_effort(body, body.synonym(*_BUDGETS))
    effort = body.choice("reasoning_effort", EFFORTS) or budget
    return _Wish(effort=body.choice(name, EFFORTS)) if isinstance(switch, str) else _Wish(switch, effort)


def _openai(reasoning: Fields) -> _Wish:
    budget = _budget_effort(reasoning, "max_tokens")
    wish = _Wish(reasoning.get("enabled", bool), reasoning.choice("effort", EFFORTS) or budget)
    reasoning.only("mode", "standard", why="the model has no such setting")
    reasoning.only("context", "auto", why="the chat template decides which reasoning stays")
    reasoning.only_off("exclude", False)
    reasoning.ignore("summary", "generate_summary")  # The reasoning is sent whole.
    reasoning.refuse_unread()
    return wish


def _anthropic(body: Fields) -> _Wish:
    given = body.get("thinking", dict, bool)
    if isinstance(given, bool):
        return _Wish(given)
    if not given:
        return _Wish()
    thinking = body.section("thinking")
    kind = thinking.kind("enabled", "adaptive", "between_tools", "disabled")
    effort = _budget_effort(thinking, "budget_tokens")
    thinking.ignore("display", "block_binding")  # They are about the blocks that come back, and their signatures.
    thinking.refuse_unread()
    return _Wish(kind != "disabled" and effort != "none", effort)


def _budget_effort(fields: Fields, name: str) -> str | None:
    """The effort for a budget of tokens, since these models cannot be held to a budget. -1 means no budget."""
    if (budget := fields.count(name, -1, default=-1)) == -1:
        return None
    return next((effort for bound, effort in _BUDGET_EFFORTS if budget < bound), "high")
