"""Anthropic's Messages API."""

from typing import override

from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest

from ...routing.decision import Decision
from .base import Dialect, Payload, children, field


class Messages(Dialect):
    path, format_field = "/messages", ("output_config", "format")
    known_fields = frozenset(AnthropicMessagesRequest.model_fields)

    @property
    @override
    def user(self) -> object:
        return field(self.body, "metadata", "user_id")

    @override
    def is_final(self, event: Payload) -> bool:
        return event.get("type") == "message_delta"

    @override
    def carries_text(self, event: Payload) -> bool:
        return event.get("type") == "content_block_delta"

    @override
    def reshape(self, payload: Payload, decision: Decision) -> None:
        if payload.get("type") in ("message", "message_delta") and (decision.refusal or decision.stopped_by):
            children(payload.get("delta", payload))[0].update(stop_reason="refusal", stop_sequence=None)

    @override
    def error_event(self, error: Payload) -> tuple[bytes, Payload]:
        return b"error", {"type": "error", "error": error}
