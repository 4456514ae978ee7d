"""Delays what clients may not see, so that /metrics before and after a request says nothing about it."""

import random
import time
from typing import Generic, TypeVar

Item = TypeVar("Item")
HELD_BACK = 10  # So many stay behind at each release, and at least so many leave.
RELEASE_SECONDS = 5.0


class Mix(Generic[Item]):
    def __init__(self) -> None:
        self.items: list[Item] = []
        self.random, self.next_release = random.Random(), 0.0

    def release(self) -> list[Item]:
        """A crowd, and no observer knows who is in it."""
        if len(self.items) < 2 * HELD_BACK or time.monotonic() < self.next_release:
            return []
        held = [self.items.pop(self.random.randrange(len(self.items))) for _ in range(HELD_BACK)]
        released, self.items, self.next_release = self.items, held, time.monotonic() + RELEASE_SECONDS
        return released
