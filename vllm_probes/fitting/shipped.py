"""The model-written texts that ship with the package: ordinary prompts, and what applications put around a question.

One row in five is held out. No probe is fitted on those, so `eval` can measure with them.
"""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import msgspec

HELD_OUT_EVERY = 5


class Row(msgspec.Struct, frozen=True):
    text: str
    kind: str = ""  # Of a prompt or a wrapper.
    subject: str = ""  # Of a passage.
    question: str = ""  # What the user had asked, and
    tool: str = ""  # the function that gave a tool result.


@dataclass(frozen=True)
class Shipped:
    prompts: list[Row]
    passages: list[Row]
    wrappers: list[Row]  # Each holds `{question}`. Those of the kinds `before` and `after` hold `{passage}` too.
    replies: list[Row]
    tool_results: list[Row]

    def wrappers_of(self, *kinds: str) -> list[str]:
        return [wrapper.text for wrapper in self.wrappers if wrapper.kind in kinds]


@cache
def shipped(held_out: bool = False) -> Shipped:
    def rows(name: str) -> list[Row]:
        content = files(__package__).joinpath("data", f"{name}.jsonl").read_bytes()
        everything = msgspec.json.Decoder(Row).decode_lines(content)
        return [row for index, row in enumerate(everything) if (index % HELD_OUT_EVERY == 2) == held_out]

    return Shipped(*map(rows, ("prompts", "passages", "wrappers", "replies", "tool_results")))


def around(wrapper: str, passage: str = "") -> tuple[str, str]:
    """The text before the question, and the text after it."""
    before, _, after = wrapper.partition("{question}")
    return before.replace("{passage}", passage), after.replace("{passage}", passage)
