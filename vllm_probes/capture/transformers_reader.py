"""Reads prompts with a Transformers model: batched by length, shared prefixes once, pooled on the fly."""

import copy
import os
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    DynamicCache,
    Mxfp4Config,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from ..core.fingerprint import Fingerprint, adapter_fingerprint, checkpoint_fingerprint, model_fingerprint
from ..core.renderer import ChatTemplate, Renderer
from .batching import batches, shared_openings
from .onednn import OneDnnLinear
from .reader import Excerpt, Reader
from .taps import read_taps

DEFAULT_LENGTH = 1 << 17  # For a model without position embeddings.


class TransformersReader(Reader):
    def __init__(self, model: PreTrainedModel, renderer: Renderer | PreTrainedTokenizerBase) -> None:
        self.model, self.config, self.device = model, model.config, model.device
        self.renderer = renderer if isinstance(renderer, Renderer) else ChatTemplate(renderer)
        self.max_length = getattr(model.config.get_text_config(), "max_position_embeddings", None) or DEFAULT_LENGTH
        self.batch_tokens = 1024 if self.device.type == "cpu" else 8192
        self.batch_rows = self.batch_tokens

    @classmethod
    def load(
        cls, name: str, dtype: str = "auto", lora: str | None = None, renderer: Renderer | None = None
    ) -> "TransformersReader":
        on_gpu, options = torch.cuda.is_available(), {}
        dtype = "float32" if dtype == "auto" and not on_gpu else dtype
        # By default Transformers downloads and runs kernels from the Hub, and for MXFP4 it has no other way.
        os.environ["USE_HUB_KERNELS"] = "NO"
        if (getattr(AutoConfig.from_pretrained(name), "quantization_config", None) or {}).get(
            "quant_method"
        ) == "mxfp4":
            options["quantization_config"] = Mxfp4Config(dequantize=True)
        model = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, device_map="auto" if on_gpu else None, use_kernels=False, **options
        )
        reader = cls(model, renderer or AutoTokenizer.from_pretrained(name))
        reader.fingerprint = checkpoint_fingerprint(name, model.config, reader.renderer)  # As the server will.
        if lora:
            from peft import PeftModel  # Slow to import.

            reader.lora_fingerprint = adapter_fingerprint(lora)
            PeftModel.from_pretrained(model, lora)  # Adds its layers to `model`, unmerged as in vLLM.
        return reader

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return model_fingerprint(self.model, self.renderer)

    def activations(self, excerpts: Sequence[Excerpt], taps: list[int]) -> Iterator[tuple[int, Tensor]]:
        prompts = [list(excerpt.token_ids) for excerpt in excerpts]
        kinds = getattr(self.config.get_text_config(), "layer_types", None) or []
        # A recurrent layer's state cannot be copied across a batch and then continued by many tokens.
        can_share = set(kinds) <= {"full_attention", "sliding_attention"}
        groups = shared_openings(prompts) if can_share or not prompts else [(0, list(range(len(prompts))))]
        linear = OneDnnLinear(packs=len(prompts) > 32)
        with self.progress(len(prompts)) as progress:
            for length, group in groups:
                opening, cache = self._read_opening(prompts[group[0]][:length], taps, linear)
                shared = len(opening)
                lengths = {index: len(prompts[index]) - shared for index in group}
                for batch in batches(lengths, shared, self.batch_tokens, self.batch_rows):
                    hidden = self._read([prompts[index][shared:] for index in batch], taps, linear, cache, shared)
                    for index, row in zip(batch, hidden, strict=True):
                        start = excerpts[index].start
                        own = row[max(start - shared, 0) : lengths[index]]
                        yield index, torch.cat([opening[start:], own]) if start < shared else own
                    progress.update(len(batch))

    def _read_opening(
        self, opening: list[int], taps: list[int], linear: OneDnnLinear
    ) -> tuple[Tensor, DynamicCache | None]:
        """Its activations and its KV. Neither if it is empty, or the model does not fill a cache."""
        cache = DynamicCache(config=self.config)
        if opening:
            hidden = read_taps(self.model, taps, torch.tensor([opening]), linear, cache=cache, use_cache=True)
            if cache.get_seq_length() == len(opening):
                return self._stacked(hidden)[0], cache
        return torch.empty(0), None

    def _read(
        self, rows: list[list[int]], taps: list[int], linear: OneDnnLinear, cache: DynamicCache | None, shared: int
    ) -> Tensor:
        """[B, T, taps, H]. Padding goes on the right, where causal attention needs no mask for it."""
        length = len(rows[0])
        inputs: dict[str, object] = {"position_ids": torch.arange(shared, shared + length, device=self.device)[None]}
        if cache is not None:
            cache = copy.deepcopy(cache)
            cache.batch_repeat_interleave(len(rows))
            inputs |= {"cache": cache, "use_cache": True}
        input_ids = torch.tensor([[*row, *[row[-1]] * (length - len(row))] for row in rows])
        return self._stacked(read_taps(self.model, taps, input_ids, linear, **inputs))

    def _stacked(self, hidden: list[Tensor]) -> Tensor:
        return torch.stack([tap.to(self.device) for tap in hidden], 2)
