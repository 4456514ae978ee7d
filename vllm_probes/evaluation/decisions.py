"""Decides offline as the server would."""

from collections.abc import Sequence

from ..capture.reader import Reader
from ..capture.scoring import view_scores
from ..core.columns import Columns
from ..core.renderer import Rendered
from ..routing.decision import Decision
from ..routing.policy import Policy
from ..routing.rules import Rules


def decide_all(reader: Reader, policy: Policy, probe_set: str, rows: Sequence[Rendered]) -> list[Decision]:
    """Rows with a response also get the response probes' scores."""
    probes = policy.probe_sets[probe_set]
    rules = Rules(policy.file, policy.digest, probes, Columns(probes.values()))
    verdicts = rules.decider.judge(*view_scores(reader, probes, rows, rules.decider.has_sticky))
    return [rules.interpret(verdict)[0] for verdict in verdicts]
