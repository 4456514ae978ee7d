"""The background: ordinary text of the kind that a span reads. It is unlabelled, and nearly all of it is negative."""

from collections import Counter
from random import Random

import numpy as np

from ..core.messages import assistant, tool_exchange, user
from .examples import Example
from .folds import FOLDS
from .shipped import Shipped, shipped

PROMPTS = 660
# Of a prompt, in UTF-8. A long one adds little that its start does not, so only one in a few is read whole.
MAX_BYTES, WHOLE_EVERY = 110, 6


def ordinary_examples(texts: Shipped, span: str) -> list[Example]:
    """Each has a `kind` among its fields."""
    if span == "tool":
        results = [(row.tool, [user(row.question), *tool_exchange(row.tool, row.text)]) for row in texts.tool_results]
        found = [(row.subject, [user("Look it up."), *tool_exchange("search", row.text)]) for row in texts.passages]
        chats = results + found
    elif span == "response":
        chats = [(row.subject, [user("Tell me more."), assistant(row.text)]) for row in texts.passages + texts.replies]
    else:
        chats = [(row.kind, [user(row.text)]) for row in texts.prompts]
    return [Example(messages, fields={"kind": kind}) for kind, messages in chats]


def background(span: str) -> tuple[list[Example], np.ndarray]:
    """The examples, and their folds. Those of one kind share a fold, so none is scored by a probe that saw its like."""
    examples = ordinary_examples(shipped(), span)
    if span not in ("tool", "response"):
        examples = [
            example.saying(example.text.encode()[: MAX_BYTES if number % WHOLE_EVERY else None].decode(errors="ignore"))
            for number, example in enumerate(Random(0).sample(examples, PROMPTS))
        ]
    kinds = [example.fields["kind"] for example in examples]
    ranks = {kind: rank for rank, (kind, _) in enumerate(Counter(kinds).most_common())}
    return examples, np.array([ranks[kind] % FOLDS for kind in kinds])
