import numpy as np
import pytest

from vllm_probes.fitting.thresholds import Scored, floor


def floor_and_odds(background):
    rng = np.random.default_rng(0)
    scores = np.concatenate([rng.normal(2, 1, 500), rng.normal(-2, 1, 500), background])
    scored = Scored(scores, (np.arange(len(scores)) < 500).astype(float))
    cut, (slope, intercept) = floor(scored, slice(1000, None), "balanced"), scored.log_odds()
    return cut, np.exp(slope * cut + intercept)


def test_the_floor_leaves_an_unrelated_background_alone():
    background = np.linspace(-5, 0, 500)
    cut, _ = floor_and_odds(background)
    assert np.mean(background >= cut) == pytest.approx(0.01, abs=0.002)


def test_a_background_like_the_positives_does_not_switch_a_probe_off():
    cut, odds = floor_and_odds(np.append(np.linspace(-5, 0, 480), [3] * 20))
    assert odds == pytest.approx(2) and cut < 1
