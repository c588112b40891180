"""The tests run on the engine that ANYNPU_ENGINE picks: by default, the GPU if there is one."""

import os

os.environ.setdefault("ANYNPU_DEVICES", "2")
# Enough to take the threaded paths, without test workers spinning on each other's cores.
os.environ.setdefault("OMP_NUM_THREADS", "2")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# So that this process can call the operators and casts of every chip, with weights in any layout.
# The import below reads it.
os.environ["ANYNPU_WAIVE"] = "missing-operator,cast-dtype,weight-format"

import hypothesis
import pytest
import torch

import torch_npu  # noqa: F401

del os.environ["ANYNPU_WAIVE"]

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
