"""What `eval` finds. Its JSON has these fields."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from ..core.rates import Rate

Change = Literal["fixed", "broken", "changed"]  # The last: still wrong, or not labelled.


class Mistake(Struct):
    place: str
    kind: Literal["miss", "false alarm"]
    score: float
    text: str


class Band(Struct):
    """The scores between two of the numbers that the policy compares a probe with."""

    band: str
    rows: int
    share: float
    positives: int
    negatives: int
    errors: int  # Rows that the probe alone, at zero, gets wrong.
    error_rate: Rate | None


class ProbeSummary(Struct):
    positives: int
    negatives: int
    miss_rate: Rate | None
    false_alarm_rate: Rate | None
    balanced_error: Rate | None
    worst_mistakes: list[Mistake]
    bands: list[Band]
    ordinary_firing_rate: Rate | None = None
    error_in_conversations: Rate | None = None
    error_in_wrappers: Rate | None = None


class RouteSummary(Struct):
    expected: int
    taken: int
    share: float
    recall: Rate | None
    precision: Rate | None


class Outcome(Struct):
    row: str  # A digest of its text.
    route: str
    fired: list[str]


class Flip(Struct):
    place: str
    text: str
    before: str
    after: str
    probes: list[str]
    change: Change


class Slice(Struct):
    rows: int
    balanced_error: Rate | None
    route_accuracy: Rate | None
    miss_rate: Rate | None  # These two count all probes' decisions together.
    false_alarm_rate: Rate | None


class Summary(Struct):
    policy: str
    rows: int
    balanced_error: Rate | None
    route_accuracy: Rate | None
    probes: dict[str, ProbeSummary]
    routes: dict[str, RouteSummary]
    confusion: dict[str, dict[str, int]]
    decisions: list[Outcome]
    model: str = ""
    fingerprint: str = ""
    data: str = ""
    shared_rows: int = 0
    tenant: str | None = None
    slices: dict[str, dict[str, Slice]] = {}  # By column and value.
    flipped: list[Flip] | UnsetType = UNSET


class Baseline(Struct):
    decisions: list[Outcome] | None = None
