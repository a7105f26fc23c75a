"""The interval for the difference of two accuracies on the same prompts."""

import numpy as np
import pytest

from rlkit.common.statistics import difference_of_shares


def test_it_is_bonett_and_prices():
    # 7 prompts won and 2 lost of 30: with one more of each, 8/32 - 3/32 +- 1.96 * sqrt((11/32 - (5/32)^2) / 32).
    found = difference_of_shares([1] * 7 + [-1] * 2 + [0] * 21)
    assert (found.mean, found.low, found.high) == pytest.approx((5 / 30, -0.03955, 0.35205), abs=1e-4)


@pytest.mark.parametrize(("prompts", "wins", "losses"), [(20, 0.05, 0.0), (50, 0.3, 0.1), (200, 0.02, 0.01)])
def test_it_covers_the_true_difference(prompts, wins, losses):
    draws = np.random.default_rng(0).choice([1, -1, 0], (400, prompts), p=[wins, losses, 1 - wins - losses])
    intervals = [difference_of_shares(row.tolist()) for row in draws]
    assert np.mean([found.low <= wins - losses <= found.high for found in intervals]) > 0.93
