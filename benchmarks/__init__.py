"""Measurements beside the peers. Run them from a checkout, as in ``python -m benchmarks.speed``."""
