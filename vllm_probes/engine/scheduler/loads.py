"""The scheduler beside a KV connector, whose blocks come without scores.

A request may use such a block if the store has its scores, or if the block lies before the first token to be scored.
"""

from collections.abc import Sequence
from typing import override

from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from ...request.tasks import StepOrders
from ..groups import whole_history_group
from ..wire import ORDERS, ScoredOutput
from .routing import RoutingScheduler
from .store import ScoreStore


class LoadingScheduler(RoutingScheduler):
    @override
    def start(self, tokens_per_hash: int) -> None:
        super().start(tokens_per_hash)
        groups, connector = self.kv_cache_config.kv_cache_groups, self.connector
        assert connector is not None
        self.group = whole_history_group(groups, self.max_model_len)
        self.tokens_per_block = groups[self.group].block_size
        self.store = ScoreStore(range(0))  # Until the runner has said what room it has.
        self.unscored: set[int] = set()  # Blocks. One that is freed stays here until it is computed again.
        self.local_hits: dict[str, int] = {}  # By request, from its lookup to its allocation.
        self.look_up, self.allocated = connector.get_num_new_matched_tokens, connector.update_state_after_alloc
        vars(connector).update(get_num_new_matched_tokens=self._look_up, update_state_after_alloc=self._allocated)

    @override
    def _get_local_prefix_cache_hit(
        self, request: Request, max_cache_hit_length: int | None = None
    ) -> tuple[KVCacheBlocks, int, int, bool]:
        hit = super()._get_local_prefix_cache_hit(request, max_cache_hit_length)
        blocks = hit[0].blocks[self.group] if self.unscored else ()
        for index in range(self._first_scored_block(request), len(blocks)):
            if (block := blocks[index].block_id) in self.unscored:
                if not self.store.has(key := self._key(request, index)):
                    request.prefix_cache_hit_limit = index * self.tokens_per_block
                    return super()._get_local_prefix_cache_hit(request, max_cache_hit_length)
                self.store.restore(key, block)
                self.unscored.remove(block)
        return hit

    def _look_up(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        found, is_async = self.look_up(request, num_computed_tokens)
        if not found:
            return found, is_async
        self.local_hits[request.request_id] = num_computed_tokens
        first = max(self._first_scored_block(request), num_computed_tokens // self.tokens_per_block)
        for index in range(first, self._blocks_for(num_computed_tokens + found)):
            if not self.store.has(self._key(request, index)):
                # A recurrent state, a sliding window and a prefill node's transfer are of use only whole.
                is_divisible = len(self.kv_cache_config.kv_cache_groups) == 1
                is_divisible &= not (request.kv_transfer_params or {}).get("do_remote_prefill")
                usable = max(index * self.tokens_per_block - num_computed_tokens, 0) * is_divisible
                return usable, is_async and usable > 0
        return found, is_async

    def _allocated(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        local = self.local_hits.pop(request.request_id, 0)
        own = blocks.blocks[self.group][: self._blocks_for(local + num_external_tokens)] if num_external_tokens else ()
        for index in range(local // self.tokens_per_block, len(own)):
            is_scored = self.store.restore(self._key(request, index), own[index].block_id)
            (self.unscored.discard if is_scored else self.unscored.add)(own[index].block_id)
        self.allocated(request, blocks, num_external_tokens)

    @override
    def _free_request_blocks(self, request: Request) -> None:
        self.local_hits.pop(request.request_id, None)
        settled = max(request.num_computed_tokens - request.num_in_flight_tokens, 0) // self.tokens_per_block
        blocks = self.kv_cache_manager.get_block_ids(request.request_id)[self.group][:settled]
        for index in reversed(range(len(blocks))):  # So that a prompt's start is the last to be forgotten.
            if blocks[index] not in self.unscored and (key := self._key(request, index)):
                self.store.save(key, blocks[index])
        super()._free_request_blocks(request)

    @override
    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        if self.unscored:
            self._forget_recomputed(scheduler_output)
        super()._update_after_schedule(scheduler_output)
        if self.store.copies:
            orders = getattr(scheduler_output, ORDERS, StepOrders({}, {})).orders
            setattr(scheduler_output, ORDERS, StepOrders(orders, self.store.take_copies()))

    def _forget_recomputed(self, scheduler_output: SchedulerOutput) -> None:
        fresh: list[Sequence[int]] = [
            ids[self.group] for ids in scheduler_output.scheduled_cached_reqs.new_block_ids if ids
        ]
        fresh += [
            new.block_ids[self.group][self._blocks_for(new.num_computed_tokens) :]
            for new in scheduler_output.scheduled_new_reqs
        ]
        self.unscored.difference_update(*fresh)
        for source, target in scheduler_output.kv_cache_block_copies or ():
            (self.unscored.add if source in self.unscored else self.unscored.discard)(target)

    @override
    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if not self.store.spare_blocks and isinstance(model_runner_output, ScoredOutput) and model_runner_output.scores:
            self.store = ScoreStore(model_runner_output.scores.spare_blocks)
        return super().update_from_output(scheduler_output, model_runner_output)

    @override
    def reset_connector_cache(self) -> bool:
        """The model's weights may have changed, and block hashes do not cover them."""
        self.store = ScoreStore(self.store.spare_blocks)
        return super().reset_connector_cache()

    def _first_scored_block(self, request: Request) -> int:
        job = self.jobs.get(request.request_id)
        first = job.first_scored_token if job else None
        return self.max_model_len if first is None else first // self.tokens_per_block

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.tokens_per_block)

    def _key(self, request: Request, index: int) -> bytes | None:
        """None for a block that is not full."""
        last = (index + 1) * self.tokens_per_block // self.tokens_per_hash - 1
        return request.block_hashes[last] if last < len(request.block_hashes) else None
