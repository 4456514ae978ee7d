"""OpenAI's Responses API."""

from typing import override

from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from ...routing.decision import Decision
from .base import Dialect, Payload, children


class Responses(Dialect):
    path, format_field, prompt_field = "/responses", ("text", "format"), "input"
    known_fields = frozenset(ResponsesRequest.model_fields)
    repeats_answer = True

    @property
    @override
    def user(self) -> object:
        return self.body.get("user") or self.body.get("safety_identifier")

    @override
    def is_final(self, event: Payload) -> bool:
        return event.get("type") in ("response.completed", "response.incomplete")

    @override
    def carries_text(self, event: Payload) -> bool:
        return str(event.get("type")).endswith(".delta")

    @override
    def reshape(self, payload: Payload, decision: Decision) -> None:
        if decision.refusal:
            _as_refusal(payload)
        if decision.stopped_by and (self.is_final(payload) or payload.get("object") == "response"):
            children(payload.get("response", payload))[0].update(
                status="incomplete", incomplete_details={"reason": "content_filter"}
            )
            if "type" in payload:
                payload["type"] = "response.incomplete"

    @override
    def error_event(self, error: Payload) -> tuple[bytes, Payload]:
        return b"error", error | {"type": "error", "error": error}


def _as_refusal(node: Payload) -> None:
    if "output_text" in (kind := str(node.get("type"))):
        node["type"] = kind.replace("output_text", "refusal")
        if "text" in node:
            node["refusal"] = node.pop("text")
        node.pop("annotations", None)
        node.pop("logprobs", None)
    for key in ("response", "output", "item", "content", "part"):
        for child in children(node.get(key)):
            _as_refusal(child)
