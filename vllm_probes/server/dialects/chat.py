"""OpenAI's chat completions, and vLLM's batch of them."""

from typing import override

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

from ...routing.decision import Decision
from .base import Dialect, Payload, children


class Chat(Dialect):
    path = "/chat/completions"
    known_fields = frozenset(ChatCompletionRequest.model_fields)

    @override
    def is_final(self, event: Payload) -> bool:
        return any(choice.get("finish_reason") for choice in children(event.get("choices")))

    @override
    def carries_text(self, event: Payload) -> bool:
        deltas = [delta for choice in children(event.get("choices")) for delta in children(choice.get("delta"))]
        return any(value for delta in deltas for key, value in delta.items() if key != "role")

    @override
    def reshape(self, payload: Payload, decision: Decision) -> None:
        for message in children(payload.get("message") or payload.get("delta")):
            if decision.refusal and "content" in message:
                message["refusal"], message["content"] = message["content"] or None, None


class ChatBatch(Chat):
    path = "/chat/completions/batch"

    @override
    def single(self, index: int) -> Dialect:
        conversations = self.body["messages"]
        assert isinstance(conversations, list)
        return Chat(self.body | {"messages": conversations[index]})
