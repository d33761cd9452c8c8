"""The neighborhood functions, as the coefficients of one formula."""

from typing import NamedTuple


class Profile(NamedTuple):
    """``h = (1 + linear * r + quadratic * r^2) * exp(-falloff * r^2)`` up to ``r = reach``.

    r is the grid distance from the winner in sigmas, and h is 0 beyond the reach.
    """

    linear: float
    quadratic: float
    falloff: float
    reach: float


# At 8 sigmas a Gaussian has fallen to 1e-14.
NEIGHBORHOODS = {
    "gaussian": Profile(0.0, 0.0, 0.5, 8.0),
    "bubble": Profile(0.0, 0.0, 0.0, 1.0),
    "triangle": Profile(-1.0, 0.0, 0.0, 1.0),
    # With the deeper brim of 1 - r^2, repulsion outweighs attraction and maps fly apart.
    "mexican_hat": Profile(0.0, -0.25, 0.5, 8.0),
}

ONLINE_ONLY = ("mexican_hat",)
"""These go negative, so a mean weighted by them is undefined."""
