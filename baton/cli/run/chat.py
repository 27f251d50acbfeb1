"""Chatting in the terminal."""

import sys
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field

import httpx
from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from rich.console import Console

from baton.cli.run.server import Json, Server
from baton.runtime.errors import RequestError, Unavailable
from baton.runtime.host.private_files import make_private_folder, private_opener
from baton.runtime.settings.cluster import state_folder

_HELP = "/clear forgets the conversation, and /exit or Ctrl-D leaves. Alt-Enter adds a line."
# A model's text must not drive the terminal.
_CONTROLS = dict.fromkeys(
    [*range(9), *range(11, 32), *range(127, 160)], "\N{REPLACEMENT CHARACTER}"
)


@dataclass
class Conversation:
    server: Server
    http: httpx.Client
    fields: Json  # Of every request.
    opening: list[Json]
    turns: list[Json] = field(default_factory=list)
    console: Console = field(default_factory=lambda: Console(stderr=True, highlight=False))

    def answer(self, question: str) -> None:
        """The answer goes to standard output, and all else to standard error.

        What was written before an interruption stays in the conversation.
        """
        turns, texts = [*self.turns, {"role": "user", "content": question}], list[str]()
        body = self.fields | {"messages": self.opening + turns}
        began_s, first_s, usage, ending, has_reasoned = time.monotonic(), 0.0, None, None, False
        try:
            with closing(self.server.stream_chat(self.http, body)) as chunks:
                for chunk in chunks:
                    first_s, usage = first_s or time.monotonic(), chunk.get("usage")
                    for choice in chunk["choices"]:
                        delta, ending = choice["delta"], choice["finish_reason"]
                        if reasoning := delta.get("reasoning_content"):
                            self.note(reasoning, end="")
                            has_reasoned = True
                        if text := delta.get("content"):
                            if has_reasoned and not texts:
                                self.note("\n")
                            texts.append(text)
                            _show(text)
        finally:
            if texts:
                self.turns = [*turns, {"role": "assistant", "content": "".join(texts)}]
            if first_s:
                print(flush=True)
        if usage and self.console.is_terminal:
            self.note(_speed(usage, first_s - began_s, time.monotonic() - first_s, ending))

    def note(self, text: str, end: str = "\n") -> None:
        self.console.print(
            text.translate(_CONTROLS),
            end=end,
            style="dim",
            markup=False,
            emoji=False,
            soft_wrap=True,
        )


def converse(conversation: Conversation) -> None:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session = PromptSession[str](history=open_history(), key_bindings=keys)
    conversation.note(_HELP)
    while True:
        try:
            match line := session.prompt(">>> ").strip():
                case "/exit" | "/quit" | "/bye":
                    return
                case "/clear":
                    conversation.turns = []
                case "/help" | "/?":
                    conversation.note(_HELP)
                case _ if line:
                    conversation.answer(line)
        except EOFError:
            return
        except KeyboardInterrupt:
            pass
        except (RequestError, Unavailable) as error:
            hint = "; /clear starts afresh" if conversation.turns else ""
            conversation.note(f"{error}{hint}")


def _show(text: str) -> None:
    print(text.translate(_CONTROLS) if sys.stdout.isatty() else text, end="", flush=True)


def _speed(usage: Json, wait_s: float, writing_s: float, ending: str | None) -> str:
    count = usage["completion_tokens"]
    rate = f" at {(count - 1) / writing_s:.1f} a second" if count > 1 else ""
    cut = ", cut off by the limit" if ending == "length" else ""
    wait = f"the first after {wait_s:.2f} s, for a prompt of {usage['prompt_tokens']}"
    return f"{count} tokens{rate}{cut}; {wait}"


def open_history() -> History:
    """In a file that only this user can read, if there can be one."""
    with suppress(OSError, RuntimeError):
        make_private_folder(folder := state_folder().expanduser())
        open(file := folder / "chat-history.v1", "ab", opener=private_opener).close()
        return FileHistory(file)
    return InMemoryHistory()
