"""How a template is asked for more reasoning, for less, or for none."""

import re
from collections.abc import Callable, Sequence
from typing import Any

EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
_USUAL = "low", "medium", "high"


def reasoning_variables(effort: str | None = None, reasons: bool | None = None) -> dict[str, Any]:
    """Most templates read `enable_thinking`, but DeepSeek's reads `thinking`, and gpt-oss's `reasoning_effort`."""
    if reasons is None and effort is not None:
        reasons = effort != "none"
    variables: dict[str, Any] = {} if reasons is None else {"enable_thinking": reasons, "thinking": reasons}
    return variables if effort is None else variables | {"reasoning_effort": effort}


NO_REASONING = reasoning_variables("none")


def template_efforts(source: str, accepts: Callable[[str], bool]) -> list[str]:
    """The efforts that a template has. One that accepts any word has the usual three, and others that it names."""
    if accepts("no such effort"):
        return [effort for effort in EFFORTS if effort in _USUAL or re.search(f"[\"']{effort}[\"']", source)]
    return [effort for effort in EFFORTS if accepts(effort)]


def nearest_effort(effort: str, offered: Sequence[str]) -> str:
    """The offered effort that is nearest to `effort`. Of two that are as near, it is the higher."""
    wanted = EFFORTS.index(effort)
    return min(reversed(offered), key=lambda other: abs(EFFORTS.index(other) - wanted), default=effort)
