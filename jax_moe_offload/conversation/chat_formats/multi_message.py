"""What gpt-oss's and Inkling's formats share: a turn is several messages, each with a header and a body."""

from jax_moe_offload.conversation.chat_formats.base import ChatFormat
from jax_moe_offload.conversation.chat_formats.scanner import Malformed, Reading, Scanner
from jax_moe_offload.conversation.chat_formats.turn import Turn


class MultiMessageFormat(ChatFormat):
    body_ends: tuple[str, ...]  # the markers that end a message's body
    text_is_content = True

    @property
    def has_tools(self) -> bool:
        return True

    @property
    def all_markers(self) -> tuple[str, ...]:
        return self.markers

    def read_body(self, scanner: Scanner, turn: Turn, is_reasoning: bool) -> Reading[None]:
        """Adds a message's body to the reasoning or the content, as a new paragraph."""
        channel = turn.reasoning if is_reasoning else turn.content
        channel.write("\n\n" if channel.text else "")
        if is_reasoning:
            yield from scanner.up_to(self.body_ends, channel.write)
        else:
            yield from self.read_content(scanner, turn, self.body_ends)
        channel.flush()

    def read_call_body(self, scanner: Scanner, call: Reading[None]) -> Reading[bool]:
        """Runs the parser `call`, and skips the rest of the body. Returns False if the body is text after all."""
        try:
            yield from call
        except Malformed:
            return scanner.exhausted and scanner.cut_short  # Half a call that a limit cut off is not shown as text.
        yield from scanner.up_to(self.body_ends, lambda skipped: None)
        return True
