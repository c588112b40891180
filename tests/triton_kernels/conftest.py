"""A folder named `triton` would be imported in its place, where Triton is not installed."""

import importlib.util

import pytest

if importlib.util.find_spec("triton") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def interpreted(monkeypatch):
    """On the cuda engine too."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
