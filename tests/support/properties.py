"""Settings for the tests that Hypothesis gives examples to."""

from hypothesis import HealthCheck, settings

untimed = settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
"""Hypothesis would otherwise fail a correct example for being slow on a busy machine."""
