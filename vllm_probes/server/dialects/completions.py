"""OpenAI's completions. They have no form for a refusal, and vLLM already says `content_filter` for a stop."""

from typing import override

from vllm.entrypoints.openai.completion.protocol import CompletionRequest

from ...core.renderer import Renderer
from .base import Dialect, Payload, children


class Completions(Dialect):
    path, prompt_field = "/completions", "prompt"
    known_fields = frozenset(CompletionRequest.model_fields)

    @override
    def single(self, index: int) -> Dialect:
        prompts = self.body["prompt"]
        is_several = isinstance(prompts, list) and not isinstance(prompts[0], int)
        return Completions(self.body | {"prompt": prompts[index]}) if is_several and isinstance(prompts, list) else self

    @override
    def without_token_ids(self, renderer: Renderer) -> Payload:
        body, prompt = super().without_token_ids(renderer), self.body["prompt"]
        if not isinstance(prompt, list):
            return body
        start = renderer.tokenize("", special=True)  # That model's tokenizer adds its own.
        return body | {"prompt": renderer.decode(prompt[len(start) :] if prompt[: len(start)] == start else prompt)}

    @override
    def is_final(self, event: Payload) -> bool:
        return any(choice.get("finish_reason") for choice in children(event.get("choices")))

    @override
    def carries_text(self, event: Payload) -> bool:
        return any(choice.get("text") for choice in children(event.get("choices")))
