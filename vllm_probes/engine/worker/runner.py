"""A mixin over vLLM's model runner: scores each step, outside the graphs, and returns scores with the tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import numpy as np
import torch
from torch import Tensor
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import ExecuteModelState, GPUModelRunner

from ...core.transforms import Transform
from ...request.tasks import Order, StepOrders, StepScores
from ..groups import whole_history_group
from ..wire import ORDERS
from .hooks import Steering
from .output import AsyncScoredOutput
from .table import ScoreTable
from .taps import attach

NO_ORDERS = StepOrders({}, {})


@dataclass
class Load:
    """What a worker loads for all policies together."""

    taps: list[int]
    weights: np.ndarray  # [taps, H, columns]
    watched: list[int]  # Columns.
    transforms: list[Transform]
    spare_tokens: int = 0  # Rows of the table beyond the KV cache's.


class ProbeRunner(GPUModelRunner):
    load: Load
    steering: Steering | None = None

    @override
    def _init_runtime_state(self, *, eplb_models_added: bool, load_dummy_weights: bool) -> None:
        load = self.load
        self.unscored: dict[str, Order] = {}  # Requests whose prompts are still being prefilled.
        self.captured: dict[str, list[Tensor]] = {}
        self.steering = Steering(load.transforms, self.max_num_tokens, self.device) if load.transforms else None
        assert isinstance(self.dtype, torch.dtype)
        like = torch.empty(1, dtype=self.dtype, device=self.device).expand(self.max_num_tokens, load.weights.shape[1])
        self.taps = attach(
            self.model,
            self.vllm_config,
            load.taps,
            self.steering,
            self.use_aux_hidden_state_outputs,
            like if self.is_last_pp_rank else None,
        )
        if self.taps.aux_layers:
            self.use_aux_hidden_state_outputs = True
            if self.pp_handler is not None:
                self.pp_handler.configure_aux_hidden_state_relay(self.model)
        super()._init_runtime_state(eplb_models_added=eplb_models_added, load_dummy_weights=load_dummy_weights)

    @override
    def initialize_kv_cache(self, kv_cache_config: KVCacheConfig, *args: object, **kwargs: object) -> None:
        super().initialize_kv_cache(kv_cache_config, *args, **kwargs)  # type: ignore[arg-type]
        if self.is_last_pp_rank:
            self.score_group = whole_history_group(self.kv_cache_config.kv_cache_groups, self.max_model_len)
            self.score_slots = self.block_tables.slot_mappings[self.score_group]
            self.set_probe_weights(self.load.weights)

    @torch.inference_mode()
    def set_probe_weights(self, weights: np.ndarray) -> None:
        """Allocates the table for the cache's full capacity, and compiles both kernels before any request."""
        config, group, self.load.weights = self.kv_cache_config, self.score_group, weights
        num_blocks, block_size = (
            config.num_blocks_per_group(config.num_blocks)[group],
            config.kv_cache_groups[group].block_size,
        )
        spare = self.load.spare_tokens // block_size + 1 if self.vllm_config.kv_transfer_config else 0
        self.spare_blocks = range(num_blocks, num_blocks + spare)
        self.score_table = ScoreTable(
            weights, self.taps.dtype, num_blocks + spare, block_size, self.device, self.vllm_config
        )
        self.watched = torch.tensor(self.load.watched, device=self.device) if self.load.watched else None
        nothing = torch.zeros(1, weights.shape[1], dtype=self.taps.dtype, device=self.device)
        self.score_table.write([nothing] * len(weights), self.score_slots.new_full((1,), -1), 1)
        self.score_table.pool(torch.zeros_like(self.block_tables.block_tables[group].gpu[:1]), [0, 0, 1, 1, -1])

    @override
    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().add_requests(scheduler_output)
        if not self.is_last_pp_rank:
            return
        step: StepOrders = getattr(scheduler_output, ORDERS, NO_ORDERS)
        for request_id, order in step.orders.items():
            if order.regions is not None or order.capture_start is not None:
                self.unscored[request_id] = order
        if step.copies:
            self.score_table.copy_blocks(zip(step.copies.values(), step.copies, strict=True))
        if scheduler_output.kv_cache_block_copies:  # The KV cache's copy-on-write.
            self.score_table.copy_blocks(scheduler_output.kv_cache_block_copies)

    @override
    def _remove_request(self, req_id: str) -> bool:
        if self.unscored.pop(req_id, None):
            self.captured.pop(req_id, None)
        return super()._remove_request(req_id)

    @override
    def sample_tokens(self, grammar_output: GrammarOutput | None) -> AsyncModelRunnerOutput | ModelRunnerOutput | None:
        scored = self.score_step() if self.is_last_pp_rank else None
        output = super().sample_tokens(grammar_output)
        if scored is None:
            return output
        assert isinstance(output, AsyncModelRunnerOutput)
        scored.inner = output
        return scored

    def aux_states(self, state: ExecuteModelState) -> Sequence[Tensor] | None:
        return state.aux_hidden_states

    def score_step(self) -> AsyncScoredOutput | None:
        """Scores every token, decoded ones too: a later turn of the conversation hits their blocks."""
        if (state := self.execute_model_state) is None:
            return None
        batch, hidden = state.input_batch, self.taps.read(self.aux_states(state))
        self.score_table.write(hidden, self.score_slots, batch.num_tokens)
        finished, counts, rows = (
            self._finish_prompts(batch, hidden) if self.unscored and batch.has_prefill else ([], [], None)
        )
        tokens = token_starts = None
        if self.watched is not None:
            slots = self.score_slots.index_select(0, batch.logits_indices).clamp_(min=0)
            tokens = self.score_table.scores[slots[:, None], self.watched]
            # With drafts a request has several rows, and only the device may know how many.
            token_starts = batch.cu_num_logits.clone() if len(slots) != batch.num_reqs else None
        if not finished and tokens is None:
            return None
        scored = AsyncScoredOutput(self.main_stream, self.output_copy_stream)
        scored.scores = StepScores(
            finished,
            counts,
            scored.copied(rows) if isinstance(rows, Tensor) else rows,
            None if tokens is None else scored.copied(tokens),
            None if token_starts is None else scored.copied(token_starts),
            self.spare_blocks,
        )
        return scored

    def _finish_prompts(
        self, batch: InputBatch, hidden: Sequence[Tensor]
    ) -> tuple[list[str], list[int], np.ndarray | Tensor | None]:
        """Host mirrors say which prompts end in this step, so nothing is read back from the device."""
        ends = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens >= batch.prefill_len_np
        is_ending, table_rows = ends.tolist(), batch.idx_mapping_np.tolist()
        finished, counts = [], []
        regions: list[int] = []
        captured: list[Tensor] = []
        for row in batch.is_prefilling_np.nonzero()[0].tolist():
            request_id = batch.req_ids[row]
            if (order := self.unscored.get(request_id)) is None:
                continue
            if order.capture_start is not None:
                self.captured.setdefault(request_id, []).append(_chunk(batch, row, order.capture_start, hidden))
            if is_ending[row]:
                finished.append(request_id)
                del self.unscored[request_id]
                captured += (chunks := self.captured.pop(request_id, ()))
                counts.append(len(order.regions) if order.regions else sum(map(len, chunks)))
                for region in order.regions or ():
                    regions += (table_rows[row], *region)
        assert not (captured and regions), "an engine captures or scores, never both at once"
        if regions:
            return (
                finished,
                counts,
                self.score_table.pool(self.block_tables.block_tables[self.score_group].gpu, regions),
            )
        return finished, counts, torch.cat(captured) if captured else None


def _chunk(batch: InputBatch, row: int, start: int, hidden: Sequence[Tensor]) -> Tensor:
    """This step's activations of one prompt, from its position `start` on: [tokens, taps * H]."""
    done, first = batch.num_computed_prefill_tokens_np[row], batch.query_start_loc_np[row]
    count = min(batch.num_scheduled_tokens[row], batch.prefill_len_np[row] - done)  # Drafts may pad it.
    return torch.cat([tap[first + max(start - done, 0) : first + count] for tap in hidden], 1).float()
