"""What routing needs to know of an API: how to read its requests, and how to write its answers."""

from collections.abc import Collection, Sequence
from typing import ClassVar

from ...core.messages import Message, user
from ...core.renderer import Renderer
from ...routing.decision import Decision

Payload = dict[str, object]
_UNSUPPORTED_FIELDS = ("use_beam_search", "chat_template", "prompt_embeds", "background")
_TOKEN_ID_FIELDS = ("logit_bias", "allowed_token_ids", "stop_token_ids", "logprob_token_ids")


def field(value: object, *path: str) -> object:
    """A request is read before vLLM has validated it, so any part may have any type."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def children(value: object) -> list[Payload]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)]


class Dialect:
    path: ClassVar[str]  # Below /v1.
    known_fields: ClassVar[Collection[str]] = ()  # vLLM ignores any other, and so must we.
    format_field: ClassVar[tuple[str, ...]] = ("response_format",)
    prompt_field: ClassVar[str] = "messages"
    repeats_answer: ClassVar[bool] = False  # In a stream's last event.

    def __init__(self, body: Payload) -> None:
        self.body = body
        self.options = {name: value for name, value in body.items() if name in self.known_fields}

    @property
    def obstacle(self) -> str | None:
        """Why this request cannot be scored honestly."""
        if name := next(filter(self.options.get, _UNSUPPORTED_FIELDS), None):
            return f"{name} is not supported"
        return "chat_template is not supported" if "chat_template" in self.template_options else None

    @property
    def template_options(self) -> Payload:
        options = self.options.get("chat_template_kwargs")
        return options if isinstance(options, dict) else {}

    @property
    def demands_format(self) -> bool:
        """Whether the client will parse the answer as a schema or a tool call."""
        if choice := self.options.get("tool_choice") if self.options.get("tools") else None:
            choice = field(choice, "mode") or field(choice, "type") or choice
        is_formatted = field(self.options, *self.format_field, "type") not in (None, "text")
        return is_formatted or bool(self.options.get("structured_outputs")) or choice not in (None, "auto", "none")

    @property
    def user(self) -> object:
        return self.body.get("user")

    @property
    def messages(self) -> Sequence[Message] | None:
        """As the client sent them, for when vLLM's renderer never sees them."""
        prompt = self.body.get(self.prompt_field)
        return (
            [user(prompt)] if isinstance(prompt, str) else [each for each in children(prompt) if "role" in each] or None
        )

    def single(self, index: int) -> "Dialect":
        """The request for one of its prompts."""
        return self

    def without_token_ids(self, renderer: Renderer) -> Payload:
        """The body for a model with another vocabulary."""
        return {name: value for name, value in self.body.items() if name not in _TOKEN_ID_FIELDS}

    def answer_in(self, payload: Payload) -> Payload:
        """The object that has the answer's id, in a whole answer or an event. It is empty if there is none."""
        places = [*children(payload.get("response")), *children(payload.get("message")), payload]
        return next((place for place in places if "id" in place), {})

    def is_error(self, payload: Payload) -> bool:
        """Of a whole answer or an event that came with the status 200."""
        answer = self.answer_in(payload)
        endings = [choice.get("finish_reason") for choice in children(payload.get("choices"))]
        is_failed = answer.get("status") == "failed" or "error" in endings or "abort" in endings
        return is_failed or payload.get("type") == "error" or bool(payload.get("error") or answer.get("error"))

    def is_final(self, event: Payload) -> bool:
        raise NotImplementedError

    def carries_text(self, event: Payload) -> bool:
        raise NotImplementedError

    def reshape(self, payload: Payload, decision: Decision) -> None:
        """Gives a refusal or a monitor's stop this API's own form, in a whole answer, a choice or an event."""

    def error_event(self, error: Payload) -> tuple[bytes, Payload]:
        """Its name, if this API's events have names, and its data."""
        return b"", {"error": error}
