"""Keeps the scores of blocks that leave the KV cache, for when a connector brings their KV back."""

from collections import OrderedDict


class ScoreStore:
    """An index of the score table's spare blocks. The runner makes the copies that it queues."""

    def __init__(self, spare_blocks: range) -> None:
        self.spare_blocks = spare_blocks  # The first is never written, so it holds NaN.
        self.blocks: OrderedDict[bytes, int] = OrderedDict()  # By block hash, least recently used first.
        self.copies: dict[int, int] = {}

    def has(self, key: bytes | None) -> bool:
        if is_held := key in self.blocks:
            self.blocks.move_to_end(key or b"")
        return is_held

    def save(self, key: bytes, block: int) -> None:
        if not self.has(key) and len(self.spare_blocks) > 1:
            is_full = len(self.blocks) == len(self.spare_blocks) - 1
            self.blocks[key] = (
                self.blocks.popitem(last=False)[1] if is_full else self.spare_blocks[len(self.blocks) + 1]
            )
            self._copy(block, self.blocks[key])

    def restore(self, key: bytes | None, block: int) -> bool:
        """Without these scores the block gets NaN, so that it can never pass for scored."""
        if self.spare_blocks:
            self._copy(self.blocks.get(key or b"", self.spare_blocks[0]), block)
        return self.has(key)

    def take_copies(self) -> dict[int, int]:
        copies, self.copies = self.copies, {}
        return copies

    def _copy(self, source: int, target: int) -> None:
        self.copies[target] = self.copies.get(source, source)  # All are read before any is written.
