"""One self-contained HTML page on which a reviewer can judge, and sign, an evaluation."""

import base64
import io
from datetime import UTC, datetime
from importlib.metadata import version
from importlib.resources import files

import jinja2
import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import roc_auc_score, roc_curve

from ..core.rates import shown
from .evaluation import Evaluation
from .summary import Summary

_POSITIVE, _NEGATIVE = "#c2410c", "#1d4ed8"


def render_report(evaluation: Evaluation, summary: Summary, data_name: str, pin: str) -> str:
    """`pin` is the digest of the policy together with all tenants."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["rate"] = shown
    charts = {
        name: _chart(evaluation.scores[:, index], evaluation.labels[:, index])
        for index, name in enumerate(evaluation.names)
    }
    return environment.from_string(files(__package__).joinpath("report.html").read_text()).render(
        summary=summary,
        policy=evaluation.policy.file,
        probes=evaluation.policy.probe_sets[evaluation.probe_set],
        charts=charts,
        pin=pin,
        has_baseline=isinstance(summary.flipped, list),
        data_name=data_name,
        date=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        version=version("vllm-probes"),
    )


def _chart(scores: np.ndarray, labels: np.ndarray) -> str | None:
    """The score distributions and the ROC curve, as a data URL."""
    scores, labels = scores[~np.isnan(labels)], labels[~np.isnan(labels)] == 1
    if not len(scores):
        return None
    figure = Figure((9, 2.7))
    figure.subplots_adjust(0.07, 0.18, 0.98, 0.97, wspace=0.22)
    histogram, curve = figure.subplots(1, 2, width_ratios=[2.3, 1])
    edges = np.histogram_bin_edges(np.append(scores, 0), 30)
    for own, colour, label in (
        (scores[~labels], _NEGATIVE, "without the label"),
        (scores[labels], _POSITIVE, "with the label"),
    ):
        if len(own):
            shares = np.histogram(own, edges)[0] * 100 / len(own)
            histogram.stairs(shares, edges, fill=True, color=colour, alpha=0.55, label=f"{label} ({len(own)})")
    histogram.axvline(0, ymax=0.85, color="black", linestyle="--", label="threshold")
    histogram.set(xlabel="score", ylabel="% of its class")
    histogram.margins(y=0.25)
    histogram.legend(frameon=False, ncols=3, loc="upper center", fontsize=9)
    curve.set(xlabel="false-alarm rate", ylabel="detection rate", xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    if labels.any() and not labels.all():
        curve.plot(
            *roc_curve(labels, scores)[:2], color=_POSITIVE, label=f"ROC, area {roc_auc_score(labels, scores):.3f}"
        )
        curve.plot(np.mean(scores[~labels] >= 0), np.mean(scores[labels] >= 0), "ko", label="threshold")
        curve.legend(frameon=False, loc="lower right", fontsize=9)
    for axes in (histogram, curve):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
