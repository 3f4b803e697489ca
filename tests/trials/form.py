"""Every trial has a quick form, for CI, and a long one, which `make trials` runs."""

import os

IS_LONG = os.environ.get("FORKBACK_LONG_TRIALS") == "1"
SEED = int(os.environ.get("FORKBACK_TRIAL_SEED") or 0)


def sized(quick, long):
    return long if IS_LONG else quick
