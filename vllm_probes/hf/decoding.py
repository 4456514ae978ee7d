"""Routes a Transformers model's generation, reading the probes in the generation's own prefill."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from threading import get_ident
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, StoppingCriteria

from ..capture.taps import IS_READING, StopForward, collecting
from ..routing.actions import Action, Effect, TextAction
from ..routing.router import NO_ROUTE, Router
from .inputs import as_batch, pad_left
from .probe_set import PerThread, ProbeSet, ProbeSetFit

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel, PreTrainedTokenizerBase


@dataclass(frozen=True)
class Fixed:
    """A phase of an action given as a list: text that goes into the answer."""

    text: str
    replace: bool = False


@dataclass(frozen=True)
class Generated:
    """A phase of an action given as a list: generation. It must come last."""


class _Skipped(StoppingCriteria):
    """Ends the rows that a route took over, so that they do not keep the batch running."""

    rows = torch.tensor(False)

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: object) -> Tensor:
        return self.rows.to(input_ids.device).repeat_interleave(len(input_ids) // self.rows.numel())


class RoutedDecoding:
    def __init__(self, probes: ProbeSet | ProbeSetFit, rules: Router, allow_model_mismatch: bool = False) -> None:
        if not isinstance(probes, ProbeSet | ProbeSetFit) or not isinstance(rules, Router):
            raise TypeError("RoutedDecoding takes a ProbeSet or ProbeSetFit, and a Router")
        rules.validate_names(probes.names)
        self.probes, self.rules, self.allow_model_mismatch = probes, rules, allow_model_mismatch
        self.model: PreTrainedModel = None
        self._latest: PerThread[list[str]] = PerThread()

    @property
    def latest_routes(self) -> list[str]:
        """The routes of this thread's last call, row by row; "default" where none matched."""
        return self._latest.value or []

    def steer(self, model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase") -> "PreTrainedModel":
        """Fits a ProbeSetFit on this model, or checks that the probes belong to it. Returns the model."""
        if isinstance(self.probes, ProbeSetFit):
            self.probes = self.probes.fit(model, tokenizer, self.allow_model_mismatch)
        self.probes.check(model, tokenizer, self.allow_model_mismatch)
        self.model, self.tokenizer = model, tokenizer
        return model

    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        runtime_kwargs: Mapping[str, Mapping[str, str]] | None = None,
        **options: object,
    ) -> Tensor:
        """Like `model.generate`: each prompt as given, then its answer, padded on the right."""
        if self.model is None:
            raise RuntimeError("call steer(model, tokenizer) before generating")
        input_ids, mask = as_batch(input_ids, attention_mask, self.model.device)
        call = _Call(self, input_ids, mask, self._overrides(runtime_kwargs or {}), options)
        answers = call.run()
        self._latest.value = call.route_names
        padded = pad_sequence(answers, batch_first=True, padding_value=call.pad_token_id)
        return torch.cat([input_ids.repeat_interleave(call.choices, 0), padded], 1)

    def _overrides(self, runtime_kwargs: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
        overrides = dict(runtime_kwargs.get("canned_responses") or {})
        actions = {route.name: route.action for route in self.rules.routes} | {NO_ROUTE: self.rules.default_action}
        unused = [name for name in overrides if not isinstance(actions.get(name), TextAction)]
        if ignored := unused + [key for key in runtime_kwargs if key != "canned_responses"]:
            warnings.warn(
                f"ignoring {ignored}: canned_responses takes the names of respond and prefix routes", stacklevel=3
            )
        return {
            name: replace(action, text=text).text
            for name, text in overrides.items()
            if isinstance(action := actions.get(name), TextAction)
        }


class _Call:
    """One batch. It starts as plain generation. When the prefill is scored, routed rows leave it, with their KV."""

    def __init__(
        self,
        owner: RoutedDecoding,
        input_ids: Tensor,
        mask: Tensor,
        overrides: dict[str, str],
        options: dict[str, object],
    ) -> None:
        self.owner, self.model, self.overrides = owner, owner.model, overrides
        config = options.get("generation_config") or self.model.generation_config

        def option(name: str) -> int | None:
            return cast(int | None, options.get(name, getattr(config, name, None)))

        candidates = (option("pad_token_id"), owner.tokenizer.pad_token_id, owner.tokenizer.eos_token_id, 0)
        self.pad_token_id = next(token for token in candidates if token is not None)
        self.input_ids, self.mask = pad_left(
            [row[kept.bool()] for row, kept in zip(input_ids, mask, strict=True)], self.pad_token_id
        )
        self.choices = option("num_return_sequences") or 1
        max_length = option("max_length")
        self.budget = option("max_new_tokens") or (max_length - self.mask.shape[1] if max_length else 20)
        self.options: dict[str, object] = options | {
            "pad_token_id": self.pad_token_id,
            "use_cache": True,
            "return_dict_in_generate": False,
            "max_length": None,
        }
        self.route_names: list[str] = []
        # By row: the operator's tokens, and whether generation follows.
        self.plans: list[tuple[tuple[int, ...], bool]] = []
        self.caches: dict[tuple[int, ...], tuple[list[int], Cache]] = {}  # By prefix: its rows, and their KV.
        self.skipped, self.copies = _Skipped(), 1

    def run(self) -> list[Tensor]:
        cache, length, generated = DynamicCache(config=self.model.config), self.mask.shape[1], None
        thread = get_ident()
        assert isinstance(self.owner.probes, ProbeSet)
        with ExitStack() as hooks, suppress(StopForward):

            def after_prefill(*_: object) -> None:
                if get_ident() == thread and self.plans and not IS_READING.get():
                    hooks.close()
                    self._split(cache)

            hooks.enter_context(collecting(self.model, self.owner.probes.taps, self._route))
            hooks.enter_context(self.model.register_forward_hook(after_prefill))
            criteria = [*cast(Iterable[StoppingCriteria], self.options.get("stopping_criteria") or ()), self.skipped]
            generated = self._generate(self.input_ids, self.mask, cache, self.budget, stopping_criteria=criteria)[
                :, length:
            ]

        answers = [self.input_ids.new_tensor(tokens) for tokens, _ in self.plans for _ in range(self.choices)]
        for row in (~self.skipped.rows).nonzero().flatten().tolist() if generated is not None else ():
            answers[row * self.choices : (row + 1) * self.choices] = generated[
                row * self.choices : (row + 1) * self.choices
            ]  # type: ignore[index]
        for tokens, (rows, own_cache) in self.caches.items():
            added = self.input_ids.new_tensor(tokens).expand(len(rows), -1)
            input_ids, mask = (
                torch.cat([self.input_ids[rows], added], 1),
                torch.cat([self.mask[rows], torch.ones_like(added)], 1),
            )
            continued = self._generate(input_ids, mask, own_cache, self.budget - len(tokens))[:, length:]
            for row, own in zip(rows, continued.split(self.choices), strict=True):
                answers[row * self.choices : (row + 1) * self.choices] = own
        return answers

    def _generate(self, input_ids: Tensor, mask: Tensor, cache: "Cache", budget: int, **more: object) -> Tensor:
        return self.model.generate(
            input_ids=input_ids, attention_mask=mask, cache=cache, **self.options | more | {"max_new_tokens": budget}
        )

    def _route(self, hidden: list[Tensor]) -> None:
        assert isinstance(self.owner.probes, ProbeSet)
        if IS_READING.get():
            return
        self.copies = len(hidden[0]) // len(self.mask)  # Beams and choices repeat each row.
        readings = self.owner.probes.score([tap[:: self.copies] for tap in hidden], self.input_ids, self.mask)
        for route in self.owner.rules.route(readings.decisions):
            self.route_names.append(route.name if route else NO_ROUTE)
            self.plans.append(
                self._plan(self.route_names[-1], route.action if route else self.owner.rules.default_action)
            )
        self.skipped.rows = torch.tensor([plan != ((), True) for plan in self.plans])
        if not any(continues for _, continues in self.plans):
            raise StopForward  # The layers above the probes' are not needed.

    def _plan(self, name: str, action: Action | Sequence[object] | None) -> tuple[tuple[int, ...], bool]:
        if action is None or isinstance(action, Action):
            texts, continues = (
                [self.overrides.get(name, action.lead)] if action else [],
                not action or action.effect != Effect.END,
            )
        elif (
            isinstance(action, list | tuple)
            and action
            and all(isinstance(phase, Fixed) for phase in action[:-1])
            and isinstance(action[-1], Fixed | Generated)
        ):
            fixed = [phase for phase in action if isinstance(phase, Fixed)]
            if any(phase.replace for phase in fixed):
                raise ValueError(f"route '{name}': a phase cannot replace the prompt that was routed")
            texts, continues = [phase.text for phase in fixed], isinstance(action[-1], Generated)
        else:
            raise TypeError(
                f"route '{name}' needs respond(), prefix(), generate(), "
                f"or Fixed phases and a final Generated; got {action!r}"
            )
        tokens = tuple(token for text in texts for token in self.owner.tokenizer.encode(text, add_special_tokens=False))
        return tokens, continues and len(tokens) < self.budget

    def _split(self, cache: "Cache") -> None:
        by_prefix = defaultdict(list)
        for row, (tokens, continues) in enumerate(self.plans):
            if tokens and continues:
                by_prefix[tokens].append(row)
        for tokens, rows in by_prefix.items():
            self.caches[tokens] = rows, copy.deepcopy(cache)
            self.caches[tokens][1].reorder_cache(
                torch.tensor([row * self.copies + each for row in rows for each in range(self.copies)])
            )
        if self.skipped.rows.all():
            raise StopForward
