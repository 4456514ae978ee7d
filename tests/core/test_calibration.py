from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

from vllm_probes import calibrate_bias
from vllm_probes.core.calibration import bounded_threshold
from vllm_probes.core.rates import Rate


@pytest.mark.parametrize(("rule", "threshold"), [("midpoint", 4), ("max_f1", 4), (("target_fpr", 0.25), 2.25)])
def test_exact_thresholds(rule, threshold):
    assert calibrate_bias([5, 6, 8.5], [0, 1, 2, 3], rule) == pytest.approx(-threshold)


def test_f1_ties_go_to_the_wider_margin():
    # Cutting at 0.5 or at 7.5 both give an F1 of 2/3, with margins of -4.5 and -6.5.
    assert calibrate_bias([1, 10], [0, 4, 5]) == -0.5
    assert calibrate_bias([8, 10], [0, 8.5, 9.5]) == -9.75
    assert calibrate_bias([2], [2]) == -2


@given(st.lists(st.integers(-3, 9), min_size=1), st.lists(st.integers(-9, 3), min_size=1))
def test_no_cut_between_scores_has_a_better_f1(positives, negatives):
    def f1(cut):
        hits = sum(score >= cut for score in positives)
        return 2 * hits / (hits + sum(score >= cut for score in negatives) + len(positives))

    if np.mean(positives) >= np.mean(negatives):
        distinct = sorted({*positives, *negatives})
        assert all(f1(-calibrate_bias(positives, negatives)) >= f1(cut) for cut in distinct[1:])


@pytest.mark.parametrize(
    "arguments",
    [
        ([], [1]),
        ([1], []),
        ([0], [1]),
        ([np.nan], [0]),
        ([1], [0], "best"),
        ([1], [0], ("target_fpr", 1)),
        ([1], [0], ["target_fpr", 0.1]),
    ],
)
def test_bad_input(arguments):
    with pytest.raises(ValueError):
        calibrate_bias(*arguments)


def test_the_balanced_threshold_ignores_class_sizes():
    rng = np.random.default_rng(0)
    assert calibrate_bias(rng.normal(3, 1, 300), rng.normal(1, 1, 30_000), "balanced") == pytest.approx(-2, abs=0.1)


@pytest.mark.parametrize(("count", "max_fpr"), [(59, 0.05), (299, 0.01), (1000, 0.01), (500, 0.1)])
def test_the_false_alarm_bound_holds_95_times_in_100(count, max_fpr):
    rng = np.random.default_rng(count)
    rates = np.array([norm.sf(bounded_threshold(rng.normal(size=count), max_fpr)) for _ in range(3000)])
    assert 0.02 < np.mean(rates > max_fpr) < 0.058  # The upper limit is two standard errors above 5%.


def test_the_bound_holds_with_ties_and_says_how_many_rows_it_needs():
    assert bounded_threshold(np.zeros(100), 0.05) > 0
    with pytest.raises(ValueError, match="needs 299 negatives; got 298"):
        bounded_threshold(np.zeros(298), 0.01)


def test_intervals_are_exact():
    assert astuple(Rate.of(np.arange(10) < 0)) == pytest.approx((0, 0, 0.3085), abs=1e-4)
    assert astuple(Rate.of(np.arange(10) < 5)) == pytest.approx((0.5, 0.1871, 0.8129), abs=1e-4)
