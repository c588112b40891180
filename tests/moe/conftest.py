import warnings

import pytest


@pytest.fixture(autouse=True)
def beyond_ascend():
    """These tests also cover empty tensors and mixed dtypes, for which chip rules warn."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r"(?s).*moe-(empty-tensor|weight-dtype)")
        yield
