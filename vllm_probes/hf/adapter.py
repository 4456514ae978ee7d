"""Steers a Transformers model's generation, where a probe's gate is open."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..capture.taps import IS_READING, collecting, watching
from ..core.probe import Gate
from ..core.spec import LOCATIONS, require_choice, tap_of
from ..core.transforms import Transform
from .inputs import as_batch
from .probe_set import ProbeSet

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel, PreTrainedTokenizerBase
    from transformers.utils import ModelOutput


class ActivationAdapter:
    def __init__(
        self,
        transform: Transform,
        layer_ids: int | Sequence[int] | None = None,
        gate: Gate | None = None,
        hook_point: str | None = None,
        token_scope: str = "after_prompt",
        last_k: int | None = None,
        from_position: int | None = None,
        layer_selector: Callable[[int], Sequence[int]] | None = None,
        require_coverage: bool = True,
        gate_driven_externally: bool = False,
        allow_model_mismatch: bool = False,
    ) -> None:
        """`hook_point` defaults to the gate's location, else to layer_input, as probes and vectors do."""
        if not isinstance(transform, Transform) or not isinstance(gate, Gate | None):
            raise TypeError("ActivationAdapter takes a transform, and a gate from Probe.as_gate()")
        if (layer_ids is None) == (layer_selector is None):
            raise ValueError("give exactly one of layer_ids and layer_selector")
        self.hook_point = hook_point or (gate.probe.location if gate else "layer_input")
        require_choice("hook_point", self.hook_point, LOCATIONS)
        if gate and gate.probe.location != self.hook_point:
            raise ValueError(
                f"hook_point '{self.hook_point}' differs from the probe's location '{gate.probe.location}'"
            )
        require_choice("token_scope", token_scope, ("after_prompt", "all", "last_k", "from_position"))
        if (
            token_scope == "last_k"
            and not (last_k and last_k > 0)
            or token_scope == "from_position"
            and (from_position is None or from_position < 0)
        ):
            raise ValueError(f"token_scope '{token_scope}' needs a valid {token_scope}")
        self.transform, self.gate, self.token_scope, self.last_k, self.from_position = (
            transform,
            gate,
            token_scope,
            last_k,
            from_position,
        )
        self.layer_selector, self.require_coverage, self.allow_model_mismatch = (
            layer_selector,
            require_coverage,
            allow_model_mismatch,
        )
        self.layer_ids = (
            [] if layer_ids is None else self._checked([layer_ids] if isinstance(layer_ids, int) else layer_ids)
        )
        self.probes = ProbeSet({"gate": gate.probe}) if gate and not gate_driven_externally else None
        self.model: PreTrainedModel = None

    def steer(self, model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase | None" = None) -> "PreTrainedModel":
        """Checks that the gate and the directions fit this model. Returns the model."""
        config = model.config.get_text_config()
        if self.layer_selector:
            self.layer_ids = self._checked(self.layer_selector(config.num_hidden_layers))
        if max(self.layer_ids) >= config.num_hidden_layers:
            raise ValueError(
                f"layer_ids {self.layer_ids} are out of range for a model of {config.num_hidden_layers} layers"
            )
        if any(direction.shape[-1] != config.hidden_size for direction in self.transform.directions.values()):
            raise ValueError(f"the directions must have the model's width, {config.hidden_size}")
        if self.probes:
            self.probes.check(model, tokenizer, self.allow_model_mismatch)
        self.model = model
        return model

    def generate(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **options: object
    ) -> "Tensor | ModelOutput":
        """`model.generate`, steered. Pad prompts on the left."""
        with self.applied():
            input_ids, mask = as_batch(input_ids, attention_mask, self.model.device)
            return self.model.generate(input_ids=input_ids, attention_mask=mask, **options)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Steers one generation in this thread, whose first forward pass is the prompt. Adapters can nest."""
        if self.model is None:
            raise RuntimeError("call steer(model, tokenizer) before generating")
        run = _Run(self)
        with ExitStack() as hooks:
            hooks.enter_context(self.model.register_forward_pre_hook(run.begin_pass, with_kwargs=True))
            if self.gate and self.probes:
                self.gate.is_open = None
                hooks.enter_context(collecting(self.model, self.probes.taps, run.decide))
            for layer in self.layer_ids:
                if layer in self.transform.directions:
                    direction = self.transform.directions[layer]
                    hooks.enter_context(
                        watching(self.model, tap_of(layer, self.hook_point), run.steerer(direction), first=False)
                    )
            yield

    def _checked(self, layer_ids: Sequence[int]) -> list[int]:
        if not layer_ids or min(layer_ids) < 0 or len(set(layer_ids)) < len(layer_ids):
            raise ValueError(f"layer_ids must list distinct layers, counted from 0; got {list(layer_ids)}")
        if self.require_coverage and (
            missing := [layer for layer in layer_ids if layer not in self.transform.directions]
        ):
            raise ValueError(f"the transform has no direction for layers {missing}")
        return list(layer_ids)


class _Run:
    def __init__(self, adapter: ActivationAdapter) -> None:
        self.adapter, self.prompt_length, self.first_position = adapter, 0, 0
        self.thread = get_ident()

    def begin_pass(self, model: "PreTrainedModel", args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        if IS_READING.get() or get_ident() != self.thread:
            return
        cache: Cache | None = kwargs.get("cache", kwargs.get("past_key_values"))
        self.first_position = int(cache.get_seq_length()) if cache is not None else 0
        if not self.prompt_length:
            mask = kwargs.get("attention_mask")
            if self.first_position:
                raise ValueError(
                    "steering needs the whole prompt in its first forward pass, but the cache already holds some"
                )
            self.input_ids, self.mask = as_batch(args[0] if args else kwargs["input_ids"], mask, model.device)
            self.prompt_length = self.input_ids.shape[1]

    def decide(self, hidden: list[Tensor]) -> None:
        """Called once every layer of the probe has reported, so the gate never opens on a partial sum."""
        gate, probes = self.adapter.gate, self.adapter.probes
        if gate and probes and gate.is_open is None and not IS_READING.get():
            gate.is_open = probes.score(hidden, self.input_ids, self.mask).decisions["gate"]

    def steerer(self, direction: Tensor) -> Callable[[Tensor], Tensor | None]:
        def steer(hidden: Tensor) -> Tensor | None:
            gate, transform = self.adapter.gate, self.adapter.transform
            is_open = torch.tensor([True]) if gate is None else gate.is_open
            if is_open is None or (IS_READING.get() and len(is_open) not in (1, len(hidden))):
                return None
            if len(is_open) not in (1, len(hidden)):
                raise ValueError("the batch changed size during a gated generation; steer such rows one at a time")
            amount = transform.amount * (is_open[:, None] & self._in_scope(hidden.shape[1]))[..., None].to(
                hidden.device
            )
            shift = transform.shift(hidden, direction.to(hidden.device), amount)
            if transform.preserve_norm and not shift.isfinite().all():
                raise ValueError("steering met non-finite activations")
            return (hidden + shift).to(hidden.dtype)

        return steer

    def _in_scope(self, length: int) -> Tensor:
        adapter, is_reading = self.adapter, IS_READING.get()
        positions = torch.arange(length) + (0 if is_reading else self.first_position)
        first = {
            "after_prompt": length if is_reading else self.prompt_length,
            "all": 0,
            "last_k": int(positions[-1]) + 1 - (adapter.last_k or 0),
            "from_position": adapter.from_position or 0,
        }
        return positions >= first[adapter.token_scope]
