import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_npu

pytestmark = pytest.mark.filterwarnings("ignore")

VALUES = np.arange(24, dtype=np.int32).reshape(2, 3, 4)


def values():
    return torch.from_numpy(VALUES).npu()


@pytest.mark.parametrize(
    ("op", "arguments", "expected"),
    [
        (torch_npu.npu_slice, ([1, 0, 1], [1, 2, 3]), VALUES[1:, :2, 1:]),
        (torch_npu.npu_indexing, ([0, 1, 0], [2, 3, 4], [1, 1, 3]), VALUES[:, 1:, ::3]),
        (torch_npu.npu_reshape, ([6, 4],), VALUES.reshape(6, 4)),
        (torch_npu.npu_broadcast, ([2, 2, 3, 4],), np.stack([VALUES] * 2)),
        (torch_npu.npu_transpose, ([2, 0, 1],), VALUES.transpose(2, 0, 1)),
        (torch_npu.npu_stride_copy, ([3, 2], [4, 12], 1), VALUES[:, :, 1].T),
    ],
)
def test_a_new_tensor_or_out(op, arguments, expected):
    x = values()
    y = op(x, *arguments)
    assert y.tolist() == expected.tolist() and y.is_contiguous() and y.data_ptr() != x.data_ptr()
    for out in (x.new_empty(0), x.new_empty(*y.shape, 2)[..., 0]):
        assert op(x, *arguments, out=out) is out and out.tolist() == expected.tolist()
    with pytest.raises(RuntimeError, match="out"):
        op(x, *arguments, out=x.new_empty(5))


def test_padding_starts_at_the_first_axis():
    expected = np.pad(VALUES, [(1, 2), (3, 0), (0, 0)])
    assert torch_npu.npu_pad(values(), [1, 2, 3]).tolist() == expected.tolist()


bounds = st.none() | st.integers(-6, 6)
entries = st.builds(slice, bounds, bounds, st.integers(-3, 3).filter(bool)) | st.integers(-3, 3)


@given(st.lists(entries | st.sampled_from([None, ...]), max_size=5))
def test_indexing_is_numpys(key):
    def mask(holds):
        return sum(1 << i for i, entry in enumerate(key) if holds(entry))

    parts = [
        one if type(one) is slice else slice(one if type(one) is int else 0, 0, 1) for one in key
    ]
    arguments = (
        *([getattr(part, name) or 0 for part in parts] for name in ("start", "stop", "step")),
        mask(lambda entry: getattr(entry, "start", 0) is None),
        mask(lambda entry: getattr(entry, "stop", 0) is None),
        mask(lambda entry: entry is ...),
        mask(lambda entry: entry is None),
        mask(lambda entry: type(entry) is int),
    )
    try:
        expected = VALUES[tuple(key)]
    except IndexError:
        with pytest.raises(RuntimeError, match="npu_indexing"):
            torch_npu.npu_indexing(values(), *arguments)
        return
    np.testing.assert_array_equal(
        torch_npu.npu_indexing(values(), *arguments).cpu().numpy(), expected, strict=True
    )


def test_stride_add_takes_blocks_of_channels():
    a, b = torch.randn(2, 48, 1, 3), torch.randn(2, 20, 1, 3)
    expected = a[:, 16:].clone()
    expected[:, :20] += b
    assert torch.equal(torch_npu.npu_stride_add(a.npu(), b.npu(), 1, 0, 2).cpu(), expected)
    with pytest.raises(RuntimeError, match="offset2"):
        torch_npu.npu_stride_add(a.npu(), b.npu(), 0, 1, 2)


def test_copies_in_place():
    x = torch.zeros(3, 2).npu()
    torch_npu.npu_view_copy(x[:, 1], torch.ones(3).npu(), False)
    torch_npu.npu_dtype_cast_(x[:, 0], torch.arange(3).npu())
    assert x.tolist() == [[0, 1], [1, 1], [2, 1]]
    with pytest.raises(RuntimeError, match="src has no effect"):
        torch_npu.npu_dtype_cast_(x, x + 1)
    assert torch_npu.copy_memory_(x, torch.arange(8.0).npu()) is x
    assert x.tolist() == [[0, 1], [2, 3], [4, 5]]
    with pytest.raises(RuntimeError, match="at least as large"):
        torch_npu.copy_memory_(x, torch.ones(5).npu())


def test_unsafe_empty_obeys_the_setting_unless_told_to_keep_the_format():
    def format_of(**options):
        empty = torch_npu.unsafe_empty_with_format([1, 16, 2, 2], acl_format=3, **options)
        return torch_npu.get_npu_format(empty)

    assert (format_of(), format_of(keep_format=True)) == (0, 3)
