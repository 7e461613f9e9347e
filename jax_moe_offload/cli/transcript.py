"""The whole of a `chat` command's conversation, with the turns that the model no longer sees, and its file."""

import json
import os
from pathlib import Path

from jax_moe_offload.conversation.album import Album
from jax_moe_offload.conversation.messages import checked_messages
from jax_moe_offload.generation.chat import Chat, Message
from jax_moe_offload.placement.files import open_input, replacing

_MOST_FILE_BYTES = 64 << 20


class Transcript:
    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self._opening = list(chat.messages)
        self._dropped: list[Message] = []  # the oldest turns, which `chat.messages` no longer has
        self._file: str | None = None  # the only one that `save` may replace

    @property
    def messages(self) -> list[Message]:
        kept = self.chat.messages
        first = next(iter(_turn_starts(kept)), len(kept))
        return [*kept[:first], *self._dropped, *kept[first:]]

    @property
    def turns(self) -> int:
        return len(_turn_starts(self.messages))

    def make_room(self, text: str, answer_tokens: int) -> int:
        """Drops old turns from the model's view, but not from `messages`. Returns how many."""
        dropped = self.chat.make_room(text, answer_tokens)
        self._dropped += dropped
        return len(_turn_starts(dropped))

    def undo(self) -> str:
        """Removes the last turn, and returns what the user had said. Dropped turns come back, as they may now fit."""
        if not (starts := _turn_starts(messages := self.messages)):
            raise ValueError("there is nothing to undo")
        self._replace(messages[: starts[-1]], self._file)
        return messages[starts[-1]]["content"]

    def reset(self) -> None:
        self._replace(self._opening, None)

    def save(self, file: str | None) -> str:
        if (file := file or self._file) is None:
            raise ValueError("/save needs a file's name, as in /save chat.json")
        if _resolved(file).exists() and (self._file is None or _resolved(file) != _resolved(self._file)):
            raise ValueError(f"{file} exists, and is not this conversation's file; give another name")
        with replacing("conversation", file) as stream:
            stream.write(json.dumps({"messages": self.messages}, ensure_ascii=False, indent=2).encode() + b"\n")
        self._file = file
        return file

    def load(self, file: str | None) -> None:
        if file is None:
            raise ValueError("/load needs a file's name, as in /load chat.json")
        with open_input("conversation", file, _MOST_FILE_BYTES) as stream:
            content = stream.read()
        try:
            document = json.loads(content)
            given = document.get("messages") if isinstance(document, dict) else document
            messages = checked_messages(given, Album(blindness="this command takes only text"))
            if any(message["role"] == "tool" or "tool_calls" in message for message in messages):
                raise ValueError("it has tool calls")
        except (ValueError, RecursionError) as error:
            raise ValueError(f"cannot load {file} ({error}); give a file that /save wrote") from error
        self._replace(messages, file)

    def _replace(self, messages: list[Message], file: str | None) -> None:
        self.chat.messages[:], self._dropped, self._file = messages, [], file


def _resolved(file: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(file)))


def _turn_starts(messages: list[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == "user"]
