"""The compatibility page calls a name working only if a test uses it."""

import pytest
from tools.tested_names import names_in

NAME = "torch_npu.sample.call"


@pytest.mark.parametrize(
    ("source", "uses"),
    [
        ("torch_npu.sample.call()", True),
        ("from torch_npu import sample as device\ndevice.call()", True),
        ("run(f'torch_npu.sample.call({1})')", True),
        ("from torch_npu.sample import call", False),
        ("torch_npu.sample.call  # torch_npu.sample.call()", False),
        ("other.call()", False),
    ],
)
def test_what_counts_as_a_use(source, uses):
    assert (NAME in names_in(source)) == uses
