"""A runner beside a drafter, which must get the aux hidden states that it asked for and no others."""

from collections.abc import Sequence
from typing import override

from torch import Tensor
from vllm.sequence import IntermediateTensors
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.model_runner import ExecuteModelState

from .runner import ProbeRunner


class DraftingRunner(ProbeRunner):
    all_aux_states: Sequence[Tensor] | None = None

    @override
    def execute_model(
        self, scheduler_output: SchedulerOutput, *args: object, **kwargs: object
    ) -> ModelRunnerOutput | AsyncModelRunnerOutput | IntermediateTensors | None:
        """Dummy runs feed the drafter too."""
        result = super().execute_model(scheduler_output, *args, **kwargs)  # type: ignore[arg-type]
        state = self.execute_model_state
        if self.taps.aux_layers and state is not None and (states := state.aux_hidden_states):
            drafters = [states[place] for place in self.taps.drafters]
            self.all_aux_states, self.execute_model_state = states, state._replace(aux_hidden_states=drafters or None)
        return result

    @override
    def aux_states(self, state: ExecuteModelState) -> Sequence[Tensor] | None:
        return self.all_aux_states
