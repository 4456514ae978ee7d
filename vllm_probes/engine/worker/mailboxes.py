"""Pinned host memory in which the pooling kernel reads its regions and leaves its results.

So a step that ends a prompt allocates nothing, and queues no copy in either direction.
"""

import torch
from vllm.v1.worker.gpu import buffer_utils
from vllm_probes_kernels.reference import REGION_FIELDS


class Mailbox:
    def __init__(self, capacity: int, columns: int) -> None:
        self.capacity = capacity
        regions = buffer_utils.UvaBuffer((capacity, REGION_FIELDS), torch.int32)
        pooled = buffer_utils.UvaBuffer((capacity, columns), torch.float32)
        self.flat_regions, self.pooled = regions.np.reshape(-1), pooled.np
        self.device_regions, self.device_pooled = regions.uva(), pooled.uva()


class Mailboxes:
    """One for each step in flight, and one for the step whose scores are being read."""

    def __init__(self, steps_in_flight: int, capacity: int, columns: int) -> None:
        self.ring = [Mailbox(capacity, columns) for _ in range(steps_in_flight + 1)]
        self.columns, self.turn = columns, 0

    def take(self, regions: int) -> Mailbox:
        """At most once a step. The step that last had this one is over, so it may be replaced."""
        self.turn = (self.turn + 1) % len(self.ring)
        if regions > self.ring[self.turn].capacity:
            self.ring[self.turn] = Mailbox(1 << regions.bit_length(), self.columns)
        return self.ring[self.turn]
