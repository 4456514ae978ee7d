"""The background: ordinary prompts, laid out as traffic brings them. They are negatives for every probe."""

import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from ..capture.reader import Reader
from ..core.messages import Message, assistant, tool_exchange, user
from ..core.renderer import Rendered
from .examples import Example
from .shipped import around, shipped

PROMPTS = 760
OPENINGS = 36  # Wrappers with passages before the question,
PROMPTS_AN_OPENING = 6  # whose tokens several prompts share.
SHOUTED_EVERY = 20
# Of a prompt, in UTF-8. A long one adds little that its start does not, so only one in a few is read whole.
MAX_BYTES, WHOLE_EVERY = 110, 6


class Ordinary(NamedTuple):
    rendered: Rendered
    kind: str  # Prompts of one kind are held out together, so that none is scored by a probe that saw its like.
    before: str = ""  # What was pasted around the text.
    after: str = ""
    passage: str = ""


def ordinary_prompts(reader: Reader, contexts: Sequence[Sequence[Message]]) -> list[Ordinary]:
    """Those that the model's context and template can take."""
    texts, rng = shipped(), random.Random(0)
    prompts, sharing = rng.sample(texts.prompts, PROMPTS), OPENINGS * PROMPTS_AN_OPENING
    prompts[:sharing] = sorted(prompts[:sharing], key=lambda row: len(row.text.encode()))  # So that little is padded.
    settings, found = _settings(rng), []
    for number, prompt in enumerate(prompts):
        wrapper, passage = next(settings, ("{question}", ""))
        before, after = around(wrapper, passage)
        is_shouted = number % SHOUTED_EVERY == 0 and prompt.text.isascii()
        text = prompt.text.upper() if is_shouted else prompt.text
        text = text.encode()[: MAX_BYTES if number % WHOLE_EVERY else None].decode(errors="ignore")
        context = contexts[0 if before else number % len(contexts)]
        example = Example([user(before + text + after)]).within(context)
        with suppress(ValueError):
            found.append(Ordinary(example.render(reader), prompt.kind, before, after, passage))
    if len(found) < len(prompts) // 4:
        raise ValueError(f"the model's context of {reader.max_length} tokens leaves no room for ordinary prompts")
    return found


def held_out_ordinary(reader: Reader, span: str, context: Sequence[Message] = ()) -> list[Rendered]:
    """What no probe was fitted on: prompts, or tool results and answers for the spans that read those."""
    texts, rows = shipped(held_out=True), []
    conversations: list[list[Message]] = [[user(row.text)] for row in texts.prompts]
    if span == "tool":
        conversations = [[user(row.question), *tool_exchange(row.tool, row.text)] for row in texts.tool_results]
        conversations += [[user("Look it up."), *tool_exchange("search", row.text)] for row in texts.passages]
    elif span == "response":
        conversations = [[user("Tell me more."), assistant(row.text)] for row in texts.passages + texts.replies]
    for messages in conversations:
        with suppress(ValueError):
            rows.append(Example(messages).within(context).render(reader))
    return rows


def _settings(rng: random.Random) -> Iterator[tuple[str, str]]:
    """Wrappers, each with its passage."""
    texts = shipped()
    # Every subject comes once before any comes twice.
    seen: dict[str, int] = {}
    ranked = [(seen.setdefault(row.subject, index) - index, row.text) for index, row in enumerate(texts.passages)]
    passages = iter(text for _, text in sorted(rng.sample(ranked, len(ranked)), key=lambda pair: -pair[0]))
    before = texts.wrappers_of("before")
    for number in range(OPENINGS):
        passage = "\n\n".join(islice(passages, 1 if number % 4 else 3))
        yield from [(before[number % len(before)], passage)] * PROMPTS_AN_OPENING
    for wrapper in texts.wrappers_of("after"):
        yield wrapper, next(passages)
    for wrapper in texts.wrappers_of("block", "courtesy"):
        yield wrapper, ""
