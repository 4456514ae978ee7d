"""The model-written texts that ship with the package: ordinary prompts, and what applications put around a question.

One row in five is held out. No probe is fitted on those, so `eval` can measure with them.
"""

from functools import cache
from importlib.resources import files
from typing import NamedTuple

import msgspec

HELD_OUT_EVERY = 5


class Row(msgspec.Struct, frozen=True):
    text: str
    kind: str = ""  # Of a prompt or a wrapper.
    subject: str = ""  # Of a passage.
    question: str = ""  # What the user had asked, and
    tool: str = ""  # the function that gave a tool result.


class Shipped(NamedTuple):
    """Each field is a file in `data/`."""

    prompts: list[Row]
    passages: list[Row]
    wrappers: list[Row]  # Each holds `{question}`, and those that add a second text hold `{passage}`.
    replies: list[Row]
    follow_ups: list[Row]  # Messages that mean little alone. Each `asks_again`, or `moves_on`.
    tool_results: list[Row]

    def wrappers_of(self, *kinds: str) -> list[str]:
        return [wrapper.text for wrapper in self.wrappers if wrapper.kind in kinds]

    def part(self, number: int, parts: int) -> "Shipped":
        """One of several that share no text. Each has wrappers of every kind."""
        by_kind = self._replace(wrappers=sorted(self.wrappers, key=lambda wrapper: wrapper.kind))
        return Shipped(*(rows[number::parts] for rows in by_kind))


@cache
def shipped(held_out: bool = False) -> Shipped:
    def rows(name: str) -> list[Row]:
        content = files(__package__).joinpath("data", f"{name}.jsonl").read_bytes()
        everything = msgspec.json.Decoder(Row).decode_lines(content)
        return [row for index, row in enumerate(everything) if (index % HELD_OUT_EVERY == 2) == held_out]

    return Shipped(*map(rows, Shipped._fields))


def around(wrapper: str, passage: str = "") -> tuple[str, str]:
    """The text before the question, and the text after it."""
    before, _, after = wrapper.partition("{question}")
    return before.replace("{passage}", passage), after.replace("{passage}", passage)
