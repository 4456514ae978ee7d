"""Server-sent events, read in any spelling that the standard allows, and written in vLLM's."""

import re
from collections.abc import AsyncIterable, AsyncIterator
from typing import NamedTuple

from ..core.json_text import from_json, to_json
from .dialects import Payload

DONE = b"[DONE]"
_BLANK_LINE = re.compile(rb"(?:\r\n|\n|\r(?=[^\n])){2}")
_BOM = b"\xef\xbb\xbf"


class Event(NamedTuple):
    name: bytes  # Empty if this API's events have none.
    data: bytes  # Empty for a comment, which keeps a connection alive.

    @classmethod
    def of(cls, name: bytes, payload: Payload) -> "Event":
        return cls(name, to_json(payload))

    @classmethod
    def parse(cls, block: bytes) -> "Event":
        fields: dict[bytes, list[bytes]] = {b"event": [b""], b"data": []}
        for line in block.removeprefix(_BOM).splitlines():
            name, _, value = line.partition(b":")
            fields.setdefault(name, []).append(value.strip())
        return cls(fields[b"event"][-1], b" ".join(fields[b"data"]))  # In JSON, a line break is as good as a space.

    @property
    def payload(self) -> Payload | None:
        return as_payload(self.data) if self.data.startswith(b"{") else None

    def __bytes__(self) -> bytes:
        if not self.data:
            return b":\n\n"
        return (b"event: %s\n" % self.name if self.name else b"") + b"data: %s\n\n" % self.data


def as_payload(content: bytes) -> Payload:
    """Raises ValueError unless it is a JSON object."""
    if not isinstance(payload := from_json(content), dict):
        raise ValueError("expected a JSON object")
    return payload


def split_events(content: bytes) -> list[Event]:
    return [Event.parse(block) for block in _BLANK_LINE.split(content) if block.strip()]


async def read_events(chunks: AsyncIterable[bytes]) -> AsyncIterator[Event]:
    """The network may cut a stream anywhere."""
    rest = b""
    async for chunk in chunks:
        *blocks, rest = _BLANK_LINE.split(rest + chunk)
        for block in filter(bytes.strip, blocks):
            yield Event.parse(block)
    for event in split_events(rest):
        yield event


def payloads_of(body: bytes, is_stream: bool) -> list[Payload]:
    if not is_stream:
        return [as_payload(body)]
    return [payload for event in split_events(body) if (payload := event.payload) is not None]
