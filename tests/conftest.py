"""Settings for all tests."""

import os

from hypothesis import HealthCheck, settings

# Before anything imports TensorFlow; subprocesses inherit them.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("KERAS_BACKEND", "tensorflow")

# The same examples on every run. `--hypothesis-profile=explore` tries new ones, and many more.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.register_profile(
    "explore", settings.get_profile("seeded"), derandomize=False, max_examples=3_000
)
settings.load_profile("seeded")
