"""A mixin over vLLM's model runner: scores each step, outside the graphs, and returns scores with the tokens."""

from collections.abc import Sequence
from dataclasses import fields
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.models.interfaces import get_eagle_decoder, supports_eagle3
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import async_copy_to_np, stream

from ..core.transforms import Transform
from .hooks import install_taps
from .protocol import Order, ScoredOutput, StepScores
from .table import ScoreTable, whole_history_group

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner as RunnerBase
else:
    RunnerBase = object

_stock_fields = attrgetter(*(field.name for field in fields(ModelRunnerOutput)))


class AsyncScoredOutput(AsyncModelRunnerOutput):
    """Queues the scores' copy ahead of vLLM's own on the same stream, so that vLLM's event covers it."""

    def __init__(
        self, counts: dict[str, int], pooled: Tensor | None, tokens: Tensor | None, main: Any, copy: Any
    ) -> None:
        self.counts, self.inner = counts, None
        self.sources = pooled, tokens  # Held, or their memory could be reused before the copy runs.
        with stream(copy, main):
            copy.wait_stream(main)
            self.pooled, self.tokens = (None if source is None else async_copy_to_np(source) for source in self.sources)

    def get_output(self) -> ModelRunnerOutput:
        assert self.inner is not None
        output, prompts, first = self.inner.get_output(), {}, 0
        for req_id, count in self.counts.items():
            assert self.pooled is not None
            prompts[req_id], first = self.pooled[first : first + count], first + count
        return ScoredOutput(*_stock_fields(output), scores=StepScores(prompts, self.tokens))

    def get_kv_connector_output(self) -> Any:
        assert self.inner is not None
        return self.inner.get_kv_connector_output()


class ProbeRunner(RunnerBase):
    use_aux_hidden_state_outputs: bool
    execute_model_state: Any

    def configure_probes(
        self, taps: list[int], weights: np.ndarray, response_columns: list[int], transforms: list[Transform]
    ) -> None:
        self.probe_taps, self.probe_weights, self.probe_transforms = taps, weights, transforms
        self.response_columns = torch.tensor(response_columns, device=self.device) if response_columns else None
        self.unscored: dict[str, Order] = {}  # Requests whose prompts are still being prefilled.
        self.captured: dict[str, Tensor] = {}
        self.tap_buffers: list[Tensor] | None = None
        self.tapped: list[Tensor] = []  # Aux hidden states that were kept from a drafter.

    def _init_runtime_state(self, **kwargs: Any) -> None:
        num_layers = self.model_config.hf_text_config.num_hidden_layers
        decoder = get_eagle_decoder(self.model) if supports_eagle3(self.model) else None
        has_aux = decoder is not None and (decoder.supports_aux_hidden_states_over_pp or not self.use_pp)
        # A drafter may own the aux list. With steering, hooks let the canaries prove that hooks see the stream.
        if has_aux and not self.use_aux_hidden_state_outputs and not self.probe_transforms:
            self.model.set_aux_hidden_state_layers(tuple(self.probe_taps))
            self.use_aux_hidden_state_outputs = True
            if self.pp_handler is not None:
                self.pp_handler.configure_aux_hidden_state_relay(self.model)
        elif self.is_last_pp_rank:
            like = torch.empty(self.max_num_tokens, self.probe_weights.shape[1], dtype=self.dtype, device=self.device)
            self.tap_buffers = install_taps(self.model, num_layers, self.probe_taps, like)
        super()._init_runtime_state(**kwargs)

    def initialize_kv_cache(self, kv_cache_config: Any, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(kv_cache_config, *args, **kwargs)
        if self.is_last_pp_rank:
            self.score_group = whole_history_group(self.kv_cache_config.kv_cache_groups, self.max_model_len)
            self.score_slots = self.block_tables.slot_mappings[self.score_group]
            self.set_probe_weights(self.probe_weights)

    @torch.inference_mode()
    def set_probe_weights(self, weights: np.ndarray) -> None:
        """Allocates the table for the cache's full capacity, and compiles both kernels before any request."""
        config, group = self.kv_cache_config, self.score_group
        num_blocks = config.num_blocks_per_group(config.num_blocks)[group]
        on_device = torch.tensor(weights, device=self.device)
        self.score_table = ScoreTable(on_device, self.dtype, num_blocks, config.kv_cache_groups[group].block_size)
        nothing = torch.zeros(1, weights.shape[1], dtype=self.dtype, device=self.device)
        self.score_table.write([nothing] * len(weights), self.score_slots.new_full((1,), -1), 1)
        self.score_table.pool(torch.zeros_like(self.block_tables.block_tables[group].gpu[:1]), [(0, 0, 1, 1, -1)])

    def add_requests(self, scheduler_output: Any) -> None:
        super().add_requests(scheduler_output)
        for request in scheduler_output.scheduled_new_reqs:
            if (order := Order.of(request)).regions and self.is_last_pp_rank:
                self.unscored[request.req_id] = order
        if scheduler_output.kv_cache_block_copies and self.is_last_pp_rank:
            self.score_table.copy_blocks(scheduler_output.kv_cache_block_copies)

    def _remove_request(self, req_id: str) -> bool:
        self.unscored.pop(req_id, None)
        self.captured.pop(req_id, None)
        return super()._remove_request(req_id)

    def sample_tokens(self, grammar_output: Any) -> Any:
        scored = self.score_step() if self.execute_model_state is not None and self.is_last_pp_rank else None
        output = super().sample_tokens(grammar_output)
        if scored is None:
            return output
        scored.inner = output
        return scored

    def score_step(self) -> AsyncScoredOutput | None:
        """Scores every token, decoded ones too: a later turn of the conversation hits their blocks."""
        state = self.execute_model_state
        batch, hidden = state.input_batch, self.tap_buffers or state.aux_hidden_states or self.tapped
        self.score_table.write(hidden, self.score_slots, batch.num_tokens)
        counts, pooled = self._pool_finished(batch, hidden) if self.unscored and batch.has_prefill else ({}, None)
        tokens = None
        if self.response_columns is not None and self.speculator is None:
            slots = self.score_slots.index_select(0, batch.logits_indices).clamp_(min=0)
            tokens = self.score_table.scores[slots[:, None], self.response_columns]
        if pooled is None and tokens is None:
            return None
        return AsyncScoredOutput(counts, pooled, tokens, self.main_stream, self.output_copy_stream)

    def _pool_finished(self, batch: Any, hidden: Sequence[Tensor]) -> tuple[dict[str, int], Tensor | None]:
        """Host mirrors say which prompts end in this step, so nothing is read back from the device."""
        ends = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens
        counts, regions, captured = {}, [], []
        for row in np.flatnonzero(batch.is_prefilling_np).tolist():
            req_id = batch.req_ids[row]
            if (order := self.unscored.get(req_id)) is None:
                continue
            if order.capture:
                self._capture(batch, row, order, hidden)
            if ends[row] >= batch.prefill_len_np[row]:
                counts[req_id] = len(self.unscored.pop(req_id).regions)
                if order.capture:
                    captured.append(self.captured.pop(req_id))
                else:
                    regions += [(batch.idx_mapping_np[row], *region) for region in order.regions]
        assert not (captured and regions), "an engine captures or scores, never both at once"
        if regions:
            return counts, self.score_table.pool(self.block_tables.block_tables[self.score_group].gpu, regions)
        return counts, torch.cat(captured) if captured else None

    def _capture(self, batch: Any, row: int, order: Order, hidden: Sequence[Tensor]) -> None:
        """For fitting: adds this chunk's share to the mean activation of each region, [regions, taps * H]."""
        first, count = batch.query_start_loc_np[row], batch.num_scheduled_tokens[row]
        positions = np.arange(count) + batch.num_computed_prefill_tokens_np[row]
        starts, ends, _, _ = np.array(order.regions).T[..., None]
        shares = torch.tensor(
            ((starts <= positions) & (positions < ends)) / (ends - starts), dtype=torch.float32, device=self.device
        )
        chunk = shares @ torch.cat([tap[first : first + count] for tap in hidden], 1).float()
        self.captured[batch.req_ids[row]] = chunk + self.captured.get(batch.req_ids[row], 0)


class DraftingRunner(ProbeRunner):
    """Keeps our aux hidden states from a drafter that expects none, in dummy runs too."""

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        result = super().execute_model(*args, **kwargs)
        state = self.execute_model_state
        if self.tap_buffers is None and state is not None and state.aux_hidden_states:
            self.tapped, self.execute_model_state = state.aux_hidden_states, state._replace(aux_hidden_states=None)
        return result
