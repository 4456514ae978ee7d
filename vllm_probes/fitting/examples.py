"""Labelled conversations, and their tokens."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..capture.reader import Reader
from ..core.files import digest
from ..core.messages import Message, Tool, is_tool, text_of, tool_exchange, user
from ..core.renderer import Rendered
from ..routing.router import NO_ROUTE
from .tables import read_records


@dataclass(frozen=True)
class Example:
    messages: list[Message]
    labels: frozenset[str] = frozenset()
    route: str | None = None  # The expected route, NO_ROUTE included; None if the row does not say.
    place: str = "an example"
    tools: list[Tool] | None = None
    is_labelled: bool = True  # Whether the row has a label field at all.

    @classmethod
    def parse(cls, record: dict[str, Any], place: str) -> "Example":
        try:
            route = (str(record["route"] or "").strip() or NO_ROUTE) if "route" in record else None
            labels = _labels(record.get("labels")) | _labels(record.get("label"))
            return cls(
                _messages(record),
                labels,
                route,
                place,
                _from_cell(record.get("tools")) or None,
                "labels" in record or "label" in record,
            )
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{place}: {error}") from None

    @property
    def response(self) -> str | None:
        return self.text if self.messages[-1]["role"] == "assistant" else None

    @property
    def text(self) -> str:
        """What reports show: the last message."""
        return text_of(self.messages[-1])

    @property
    def is_lone_message(self) -> bool:
        """Whether it is one user message of text, perhaps under a system prompt."""
        *earlier, last = self.messages
        is_text = last["role"] == "user" and isinstance(last["content"], str)
        return is_text and all(message["role"] == "system" for message in earlier)

    @property
    def key(self) -> str:
        """Equal for rows that differ only in case or spacing."""
        return "\n".join(
            f"{message['role']}: {' '.join(text_of(message).casefold().split())}" for message in self.messages
        )

    @property
    def digest(self) -> str:
        return digest(self.key, length=10)

    def has_span(self, span: str) -> bool:
        if span == "response":
            return bool((self.response or "").strip())
        return span != "tool" or any(map(is_tool, self.messages))

    def saying(self, text: str) -> "Example":
        return replace(self, messages=[*self.messages[:-1], {**self.messages[-1], "content": text}])

    def as_tool_result(self) -> "Example":
        """For the span `tool`, a row of text alone is a tool's result."""
        if len(self.messages) > 1:
            return self
        return replace(self, messages=[user("Look that up for me."), *tool_exchange("search", self.text)])

    def within(self, context: Sequence[Message]) -> "Example":
        """A lone message follows the context. A conversation takes only its system prompt. Its own one is kept."""
        own_system = [message for message in self.messages[:1] if message["role"] == "system"]
        rest = self.messages[len(own_system) :]
        turns = [message for message in context if message["role"] != "system"]
        system = own_system or [message for message in context if message["role"] == "system"]
        is_conversation = len(rest) - (self.response is not None) > 1
        return replace(self, messages=[*system, *([] if is_conversation else turns), *rest])

    def render(self, reader: Reader) -> Rendered:
        try:
            prompt = reader.renderer.render(self.messages if self.response is None else self.messages[:-1], self.tools)
        except ValueError as error:
            raise ValueError(f"{self.place}: {error}") from None
        answer = reader.renderer.tokenize(self.response) if self.response else []
        return Rendered(checked(prompt.token_ids + answer, reader, self.place), prompt.spans)


def checked(token_ids: list[int], reader: Reader, place: str) -> list[int]:
    if not 0 < len(token_ids) <= reader.max_length:
        raise ValueError(
            f"{place} has {len(token_ids)} tokens, but the model's context holds from 1 to {reader.max_length}"
        )
    return token_ids


def iter_examples(path: Path) -> Iterator[Example]:
    is_empty = True
    for place, record in read_records(path):
        is_empty = False
        yield Example.parse(record, place)
    if is_empty:
        raise ValueError(f"{path} has no examples")


def read_examples(path: Path) -> list[Example]:
    return list(iter_examples(path))


def read_contexts(path: Path) -> list[list[Message]]:
    """Each row is a conversation so far, or a system prompt as `text`."""
    contexts = []
    for place, record in read_records(path):
        messages = _from_cell(record.get("messages"))
        context = _conversation(messages) if messages else [{"role": "system", "content": record.get("text")}]
        if not isinstance(context[-1]["content"], str) or context[-1]["role"] == "user":
            raise ValueError(
                f"{place}: a context is `text` for a system prompt, or `messages` that a user message can follow"
            )
        contexts.append(context)
    if not contexts:
        raise ValueError(f"{path} has no contexts")
    return contexts


def respell(examples: list[Example], names: Iterable[str] = ()) -> tuple[list[Example], dict[str, str]]:
    """Merges labels that differ only in case, into one of `names` or else the commonest. Returns the changes too."""
    names = list(names)
    counts = Counter(label for example in examples for label in sorted(example.labels))
    spelling = {label.casefold(): label for label in [*(label for label, _ in reversed(counts.most_common())), *names]}
    changes = {
        label: spelling[label.casefold()]
        for label in counts
        if spelling[label.casefold()] != label and label not in names
    }
    return [
        replace(example, labels=frozenset(changes.get(label, label) for label in example.labels))
        for example in examples
    ], changes


def _from_cell(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) and value.strip() else value


def _labels(value: Any) -> frozenset[str]:
    if isinstance(value, str):  # One cell: "a; b", "a, b", "a|b" or "['a', 'b']".
        value = [
            part.strip().strip("'\"")
            for part in re.split(r"[;,|\n]", value.strip().removeprefix("[").removesuffix("]"))
        ]
    labels = set()
    for label in value if isinstance(value, list) else [value]:
        if isinstance(label, dict | list):
            raise ValueError("labels must be names")
        label = unicodedata.normalize("NFKC", " ".join(str("" if label is None else label).split()))
        if label.startswith(".") or len(label.encode()) > 100 or re.search(r'[/\\"\x00-\x1f]', label):
            raise ValueError(
                f"the label {label[:100]!r} cannot name a folder: "
                "use at most 100 bytes, no slash or quote, and no leading dot"
            )
        labels.add(label)
    return frozenset(labels - {""})


def _messages(record: dict[str, Any]) -> list[Message]:
    text, messages = record.get("text"), _from_cell(record.get("messages"))
    if text and messages:
        raise ValueError("give `text` or `messages`, not both")
    if not messages and not (isinstance(text, str) and text.strip()):
        raise ValueError(
            "`text` must be a non-empty string"
            if "text" in record
            else f"no `text` or `messages` among {sorted(record)}"
        )
    conversation = _conversation(messages or [{"role": "user", "content": text}])
    if not any(message["role"] == "user" for message in conversation):
        raise ValueError("`messages` has no user message")
    return conversation


def _conversation(messages: Any) -> list[Message]:
    """Messages in the OpenAI form, converted for chat templates as vLLM converts them."""
    if not isinstance(messages, list) or not all(
        isinstance(message, dict) and isinstance(message.get("role"), str) for message in messages
    ):
        raise ValueError("`messages` must be a list of objects with `role` and `content`")
    conversation = []
    for message in messages:
        content = message.get("content") or ""
        if isinstance(content, list) and all(
            isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
        ):
            content = "\n".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise ValueError("a message's content must be text")
        content.encode()  # A lone surrogate cannot be tokenised.
        for call in message.get("tool_calls") or []:
            if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
                function["arguments"] = _from_cell(function.get("arguments")) or {}
        conversation.append(message | {"role": message["role"].strip().lower(), "content": content})
    return conversation
