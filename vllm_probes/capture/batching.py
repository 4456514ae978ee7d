"""Orders prompts so that a shared opening is computed once, and little is padded."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from ..core.skeleton import shared_length

MIN_SAVED_TOKENS = 128  # An opening takes a forward pass of its own, and its prompts then go in smaller batches.
MAX_DEPTH = 8
MAX_CACHED_TOKENS = 1 << 14  # In one batch, counting each row's copy of the shared opening.


def shared_openings(prompts: Sequence[list[int]]) -> Iterator[tuple[int, list[int]]]:
    """Groups of prompts' indices, each with the number of leading tokens that they share and that none ends on."""
    order = sorted(range(len(prompts)), key=prompts.__getitem__)
    # Between neighbours in sorted order. What a run of them shares is the least of these.
    shared = [
        min(shared_length(prompts[one], prompts[other]), len(prompts[one]) - 1, len(prompts[other]) - 1)
        for one, other in pairwise(order)
    ]

    def split(first: int, last: int, base: int, depth: int) -> Iterator[tuple[int, list[int]]]:
        """Yields the groups that are worth their own opening, and then the rest under `base`."""
        rest: list[int] = []
        runs = [(first, last, 0)]
        while runs:
            start, end, level = runs.pop()
            length = min(shared[start:end], default=0)
            if (length - base) * (end - start) >= MIN_SAVED_TOKENS and depth < MAX_DEPTH:
                yield from split(start, end, length, depth + 1)
            elif start == end or level == MAX_DEPTH:
                rest += order[start : end + 1]
            else:
                cuts = [start - 1, *(index for index in range(start, end) if shared[index] == length), end]
                runs += [(before + 1, after, level + 1) for before, after in pairwise(cuts)]
        if rest:
            yield base, rest

    return split(0, len(order) - 1, 0, 0) if order else iter(())


def batches(lengths: dict[int, int], opening: int, max_tokens: int, max_rows: int) -> Iterator[list[int]]:
    """`lengths` are by index, after the opening. Longest first, so that running out of memory happens at once."""
    order, first = sorted(lengths, key=lambda index: -lengths[index]), 0
    while first < len(order):
        longest = lengths[order[first]]
        size = max(min(max_tokens // longest, MAX_CACHED_TOKENS // (opening + longest), max_rows), 1)
        batch, padding = [], 0
        for index in order[first : first + size]:
            padding += longest - lengths[index]
            if padding > max_tokens // 16:  # About what one more forward pass costs.
                break
            batch.append(index)
        yield batch
        first += len(batch)
