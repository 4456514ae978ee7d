"""Renders for the Transformers engine as the server will. vLLM is slow to import, so it is asked only if it differs."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import override

from transformers import AutoConfig, AutoTokenizer

from .. import portable
from ..core.messages import Message, Tool, has_media
from ..core.renderer import ChatTemplate, Rendered, Renderer

# vLLM renders these with code of its own, not with their chat templates.
OWN_RENDERERS = (
    "GptOss",
    "DeepseekV32",
    "DeepseekV4",
    "KimiK3",
    "MoonshotKimia",
    "Qwen4Moe",
    "HYV4VL",
    "Ergo",
    "Inkling",
    "Alpamayo2",
)
_MISTRAL_TYPES = ("mistral", "ministral", "mixtral", "pixtral", "voxtral")  # If their own tokenizer file is there.
_PLAIN_KEYS = {"role", "content", "tool_calls", "tool_call_id"}


class ServedTemplate(ChatTemplate):
    def __init__(self, model: str, override: str | None) -> None:
        super().__init__(AutoTokenizer.from_pretrained(model), override)
        self.model = model

    @override
    def render(self, messages: Sequence[Message], tools: Sequence[Tool] | None = None) -> Rendered:
        if any(map(has_media, messages)):
            raise ValueError("images and audio need --engine vllm")
        is_plain = all(
            each.keys() <= _PLAIN_KEYS and isinstance(each["content"], str) and each["role"] != "developer"
            for each in messages
        )
        return super().render(messages, tools) if is_plain and not tools else self._vllms.render(messages, tools)

    @cached_property
    def _vllms(self) -> Renderer:
        return _vllms_renderer(self.model, self.override)


def served_renderer(model: str, override: str | None) -> Renderer:
    config = AutoConfig.from_pretrained(model)
    has_own = any(name.startswith(OWN_RENDERERS) for name in config.architectures or ())
    has_own |= (
        config.model_type.startswith(_MISTRAL_TYPES)
        or any(Path(model).glob("tekken*.json"))
        or any(Path(model).glob("tokenizer*.model.v*"))
    )
    if not has_own and (template := ServedTemplate(model, override)).source:
        return template
    return _vllms_renderer(model, override)  # It also has templates for some models that lack one.


def _vllms_renderer(model: str, override: str | None) -> Renderer:
    portable.select_if_needed()
    quiet_vllm()
    from vllm.config import ModelConfig

    from ..engine.vllm_reader import load_renderer

    return load_renderer(ModelConfig(model), override)


def quiet_vllm() -> None:
    """Our stdout is for results."""
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
