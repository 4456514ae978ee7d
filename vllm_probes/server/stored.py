"""Stored Responses across hand-offs: either server can go on with a conversation that the other took part in."""

from contextlib import suppress
from typing import cast

from openai_harmony import Message, Role
from pydantic import TypeAdapter, ValidationError
from vllm.entrypoints.openai.responses.harmony import response_input_to_harmony
from vllm.entrypoints.openai.responses.protocol import ResponseInputOutputItem, ResponseOutputItem
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses

from ..core.messages import user
from .dialects import Payload
from .dialects.base import children

_OUTPUT_ITEM: TypeAdapter[ResponseOutputItem] = TypeAdapter(ResponseOutputItem)


class StoredResponses:
    """Clients see vLLM's store alone. It holds inputs in its renderer's form, so we keep them as they were sent."""

    def __init__(self, serving: OpenAIServingResponses) -> None:
        self.serving = serving
        self.inputs: dict[str, tuple[object, list[Payload]]] = {}  # By response: the one before it, and its own input.

    def remember(self, response_id: str, body: Payload) -> None:
        if response_id in self.serving.response_store:
            self.inputs[response_id] = body.get("previous_response_id"), _input_items(body)

    def with_history(self, body: Payload) -> Payload:
        """The request for a server that has not seen the earlier turns."""
        turns, previous, seen = [_input_items(body)], body.get("previous_response_id"), set()
        while isinstance(previous, str) and previous in self.inputs and previous not in seen:  # Clients choose ids.
            seen.add(previous)
            output = self.serving.response_store[previous].output
            previous, earlier = self.inputs[previous]
            turns.append(earlier + _as_input(output))
        if not seen:
            return body
        rest = {name: value for name, value in body.items() if name != "previous_response_id"}
        return rest | {"input": [item for turn in reversed(turns) for item in turn]}

    def replace(self, response_id: str, answer: Payload) -> None:
        """This server stored an empty answer, since its request ended with the prefill."""
        if (stored := self.serving.response_store.get(response_id)) is None:
            return
        stored.output = []
        for item in children(answer.get("output")):
            with suppress(ValidationError):  # Of a kind that vLLM could not render either.
                stored.output.append(_OUTPUT_ITEM.validate_python(item))
        if self.serving.use_harmony:  # There the stored messages end with that answer too.
            messages = cast(list[Message], self.serving.msg_store[response_id])
            if messages[-1].author.role == Role.ASSISTANT:
                messages.pop()
            items = cast(list[ResponseInputOutputItem], _as_input(stored.output))
            messages += filter(None, (response_input_to_harmony(item, stored.output) for item in items))


def _input_items(body: Payload) -> list[Payload]:
    given = body.get("input")
    return [dict(user(given))] if isinstance(given, str) else children(given)


def _as_input(output: list[ResponseOutputItem]) -> list[Payload]:
    """Without ids and reasoning, which mean something only to the server that made them."""
    items: list[Payload] = []
    for item in output:
        if item.type == "message":
            texts = [part.text if part.type == "output_text" else part.refusal for part in item.content]
            items.append({"role": "assistant", "content": "".join(texts)})
        elif item.type == "function_call":
            items.append(item.model_dump(include={"type", "call_id", "name", "arguments"}))
    return items
