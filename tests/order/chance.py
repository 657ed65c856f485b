"""A chi-square test with no SciPy."""

import numpy as np
import numpy.typing as npt


def fits(counts: npt.ArrayLike, odds: npt.ArrayLike = 1.0) -> bool:
    """Say whether chance would give such counts, at about one in 30,000."""
    seen = np.asarray(counts, dtype=float).ravel()
    expected = np.broadcast_to(np.asarray(odds, dtype=float), seen.shape)
    expected = expected * seen.sum() / expected.sum()
    freedom = len(seen) - 1
    ratio = ((seen - expected) ** 2 / expected).sum() / freedom
    # The cube root is close to normal (Wilson and Hilferty).
    variance = 2 / (9 * freedom)
    return bool(ratio ** (1 / 3) < 1 - variance + 4 * variance**0.5)
