"""A runner that tells the steering hooks, each step, which of the batch's tokens each `steer` entry applies to."""

from typing import override

import numpy as np
from vllm.utils import torch_utils
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch

from ...core.transforms import AdditiveTransform, NormPreservingTransform, ProjectionTransform, Transform
from ...routing.weights import Steering
from ..wire import ORDERS
from .runner import NO_ORDERS, ProbeRunner


def transform_of(steering: Steering) -> Transform:
    transform = (AdditiveTransform if steering.entry.transform == "additive" else ProjectionTransform)(steering.vectors)
    return NormPreservingTransform(transform) if steering.entry.preserve_norm else transform


class SteeringRunner(ProbeRunner):
    @override
    def _init_runtime_state(self, *, eplb_models_added: bool, load_dummy_weights: bool) -> None:
        super()._init_runtime_state(eplb_models_added=eplb_models_added, load_dummy_weights=load_dummy_weights)
        self.slot_strengths = np.zeros((self.max_num_reqs, len(self.load.transforms)), np.float32)
        self.was_steering = False

    @override
    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().add_requests(scheduler_output)
        orders = getattr(scheduler_output, ORDERS, NO_ORDERS).orders
        for request in scheduler_output.scheduled_new_reqs:
            strengths = self.slot_strengths[self.req_states.req_id_to_index[request.req_id]]
            strengths[:] = 0
            if (order := orders.get(request.req_id)) and order.strengths:
                strengths[list(order.strengths)] = list(order.strengths.values())

    @override
    def prepare_inputs(self, scheduler_output: SchedulerOutput, *args: object, **kwargs: object) -> InputBatch:
        batch = super().prepare_inputs(scheduler_output, *args, **kwargs)  # type: ignore[arg-type]
        assert self.steering is not None
        by_row = self.slot_strengths[batch.idx_mapping_np]
        if self.was_steering:
            self.steering.strengths.zero_()
        self.was_steering = bool(by_row.any())
        if self.was_steering:
            # After a preemption one step can hold both prompt and answer, and only the answer is steered.
            prompt_left = self.req_states.prompt_len.np[batch.idx_mapping_np] - batch.num_computed_tokens_np
            prompt_ends = batch.query_start_loc_np[: batch.num_reqs] + prompt_left
            rows = np.repeat(np.arange(batch.num_reqs), batch.num_scheduled_tokens)
            by_token = by_row[rows] * (np.arange(len(rows)) >= prompt_ends[rows])[:, None]
            torch_utils.async_tensor_h2d(by_token, out=self.steering.strengths[: len(rows)])
        return batch
