"""Joins the answers to a request of several prompts, some of which other servers gave."""

from collections.abc import Mapping

from ..core.json_text import to_json
from .dialects import Payload
from .dialects.base import children
from .events import DONE, Event, payloads_of


def merge(local: bytes, others: Mapping[int, bytes], choices: int, is_stream: bool) -> bytes:
    """`others` are by prompt, and each prompt has so many `choices`."""

    def is_here(choice: Payload) -> bool:
        return _index(choice) // choices not in others

    own = payloads_of(local, is_stream)
    theirs = [(prompt, payload) for prompt, body in others.items() for payload in payloads_of(body, is_stream)]
    for prompt, payload in theirs:
        for choice in children(payload.get("choices")):
            choice["index"] = prompt * choices + _index(choice)
        # The prompt was counted here already.
        if (usage := children(payload.get("usage"))) and not (is_stream and payload.get("choices")):
            for total in children(own[-1].get("usage")):
                for name in ("completion_tokens", "total_tokens"):
                    total[name] = int(str(total[name])) + int(str(usage[0].get("completion_tokens", 0)))
    if is_stream:
        payloads = [payload for _, payload in theirs if payload.get("choices") or "error" in payload]
        payloads += [payload for payload in own if all(map(is_here, children(payload.get("choices"))))]
        return b"".join(map(bytes, [*(Event.of(b"", payload) for payload in payloads), Event(b"", DONE)]))
    merged = [
        *filter(is_here, children(own[0]["choices"])),
        *(choice for _, payload in theirs for choice in children(payload.get("choices"))),
    ]
    return to_json(own[0] | {"choices": sorted(merged, key=_index)})


def _index(choice: Payload) -> int:
    return int(str(choice.get("index", 0)))
