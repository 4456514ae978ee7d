"""Labelled conversations, and their tokens."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.files import digest
from ..core.messages import Message, Tool, is_tool, text_of, tool_exchange, user
from ..core.renderer import Rendered
from ..routing.router import NO_ROUTE
from .cells import CONTINUATION, conversation_in, is_audit_line, labels_in, messages_in, tools_in
from .tables import Fields, read_records

if TYPE_CHECKING:  # It imports torch, which reading a file has no need of.
    from ..capture.reader import Reader

MAX_CHARACTERS_A_TOKEN = 32  # Text that is longer than this allows is refused without being tokenised.


@dataclass(frozen=True)
class Example:
    messages: list[Message]
    labels: frozenset[str] = frozenset()
    route: str | None = None  # The expected route, NO_ROUTE included; None if the row does not say.
    place: str = "an example"
    tools: list[Tool] | None = None
    is_labelled: bool = True  # Whether the row has a label field at all.
    fields: Mapping[str, object] = field(default_factory=dict, compare=False)  # The row's other columns.
    is_text: bool = True  # False if the row gave `messages`, and so says whose words they are.

    @classmethod
    def parse(cls, record: Fields, place: str) -> "Example":
        try:
            # An audit log's `route` is what was decided then, which may be the very mistake.
            expects_route = "route" in record and not is_audit_line(record)
            route = (str(record["route"] or "").strip() or NO_ROUTE) if expects_route else None
            labels = labels_in(record.get("labels")) | labels_in(record.get("label"))
            others = {
                key: value
                for key, value in record.items()
                if key not in ("text", "messages", "prompt", "tools", "review_context")
                and not CONTINUATION.fullmatch(key)
            }
            return cls(
                messages_in(record),
                labels,
                route,
                place,
                tools_in(record),
                "labels" in record or "label" in record,
                others,
                is_text=bool(record.get("text")) and "review_context" not in record,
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
        if len(self.messages) > 1 or not self.is_text:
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

    def render(self, reader: "Reader") -> Rendered:
        if (
            length := sum(len(text_of(message)) for message in self.messages)
        ) > MAX_CHARACTERS_A_TOKEN * reader.max_length:
            raise ValueError(
                f"{self.place} has {length} characters, but the model's context holds {reader.max_length} tokens"
            )
        try:
            prompt = reader.renderer.render(self.messages if self.response is None else self.messages[:-1], self.tools)
        except ValueError as error:
            raise ValueError(f"{self.place}: {error}") from None
        answer = reader.renderer.tokenize(self.response) if self.response else []
        return Rendered(checked(prompt.token_ids + answer, reader, self.place), prompt.spans)


def checked(token_ids: list[int], reader: "Reader", place: str) -> list[int]:
    if not 0 < len(token_ids) <= reader.max_length:
        raise ValueError(
            f"{place} has {len(token_ids)} tokens, but the model's context holds from 1 to {reader.max_length}"
        )
    return token_ids


def iter_examples(path: Path) -> Iterator[Example]:
    """A bad row is an error, except in an audit log, whose lines are whatever clients sent."""
    is_empty, left_out, first_cause = True, 0, ""
    for place, record in read_records(path):
        is_logged = is_audit_line(record)
        if is_logged and "messages" in record and (not record["messages"] or record.get("action") == "error"):
            continue  # It was refused, and may be anything.
        try:
            if is_logged and "messages" not in record:
                raise ValueError(f"{place} is from an audit log without conversations; serve with --audit-prompts")
            example = Example.parse(record, place)
        except ValueError as error:
            if not is_logged:
                raise
            left_out, first_cause = left_out + 1, first_cause or str(error)
            continue
        is_empty = False
        yield example
    if is_empty:
        raise ValueError(first_cause or f"{path} has no examples")
    if left_out:
        warnings.warn(f"leaving out {left_out} lines of the log. The first: {first_cause}", stacklevel=2)


def logged_scores(line: Example) -> dict[str, float]:
    """Of an audit log's line."""
    scores = line.fields.get("scores") or {}
    if not isinstance(scores, dict):
        raise ValueError(f"{line.place}: `scores` must map each probe to a number")
    return {name: score for name, score in scores.items() if isinstance(score, int | float) and math.isfinite(score)}


def read_examples(path: Path) -> list[Example]:
    return list(iter_examples(path))


def read_contexts(path: Path) -> list[list[Message]]:
    """Each row is a conversation so far, or a system prompt as `text`."""
    contexts = []
    for place, record in read_records(path):
        context = conversation_in(record.get("messages")) or [{"role": "system", "content": record.get("text")}]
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
