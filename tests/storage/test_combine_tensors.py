import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_npu
from support import held_back
from torch_npu.utils import get_part_combined_tensor, is_combined_tensor_valid, npu_combine_tensors


def ones(*shape, **options):
    return torch.ones(*shape, **{"device": "npu", **options})


@given(
    st.lists(st.lists(st.integers(0, 4), max_size=3), min_size=1, max_size=5),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    st.booleans(),
)
def test_tensors_and_their_views_move_into_the_buffer(shapes, dtype, keep_values):
    values = [torch.randn(shape).to(dtype) for shape in [[2], *shapes]]
    tensors = [value.npu() for value in values]
    views = [tensor.view(-1)[1:] for tensor in tensors]
    combined = npu_combine_tensors(tensors, require_copy_value=keep_values)
    values = [value * keep_values for value in values]
    assert combined.cpu().equal(torch.cat([value.view(-1) for value in values]))
    combined += 1
    for value, tensor, view in zip(values, tensors, views, strict=True):
        assert tensor.cpu().equal(value + 1) and view.cpu().equal(value.view(-1)[1:] + 1)


def test_a_whole_storage_moves_even_if_the_tensor_is_a_slice():
    base = torch.arange(5.0, device="npu")
    assert npu_combine_tensors([base[1:3], ones(1)]).tolist() == [0, 1, 2, 3, 4, 1]
    assert base.tolist() == [0, 1, 2, 3, 4]


def test_the_parts_keep_the_buffer_alive_and_it_counts_once():
    before = torch.npu.memory_allocated()
    a, b = ones(1 << 16), ones(1 << 16)
    part = get_part_combined_tensor(npu_combine_tensors([a, b]), (1 << 16) - 1, 2)
    assert torch.npu.memory_allocated() - before == (1 << 19) + 512
    torch.zeros(1 << 17, device="npu")
    part *= 3
    assert (a[-2:].tolist(), b[:2].tolist()) == ([1, 3], [3, 1])
    del a, b, part
    assert torch.npu.memory_allocated() == before


def test_growing_either_side_leaves_the_other_whole():
    a, b = ones(4), ones(4) * 2
    combined = npu_combine_tensors([a, b])
    a.resize_(1000).zero_()
    combined.resize_(1000).zero_()
    torch.zeros(8, device="npu")
    assert b.tolist() == [2] * 4


def test_combining_is_ordered_on_the_stream():
    a, b = ones(3), ones(2)
    npu_combine_tensors([ones(1).add_(1)]).mul_(2)  # Loads the kernels.
    with held_back():
        a += 1
        combined = npu_combine_tensors([a, b]).mul_(2)
    assert combined.tolist() == [4, 4, 4, 2, 2]


def test_nothing_gives_none_and_validity():
    assert npu_combine_tensors([]) is None and npu_combine_tensors([ones(0)]) is None
    tensors = [ones(2, 2), ones(3)]
    combined = npu_combine_tensors(tensors)
    assert get_part_combined_tensor(None, 0, 1) is get_part_combined_tensor(combined, 0, 0) is None
    assert is_combined_tensor_valid(combined, tensors) and is_combined_tensor_valid(None, [])
    assert not is_combined_tensor_valid(None, tensors)
    for stranger in (None, ones(3), tensors[0].t()):
        assert not is_combined_tensor_valid(combined, [*tensors, stranger])


def test_refusals_change_nothing():
    x, big = ones(4), ones(8)
    address, change = x.data_ptr(), torch_npu.npu_change_data_ptr
    for call, message in [
        (lambda: npu_combine_tensors([x, None]), r"(?s)tensor 1 must not be None.*ERR00001"),
        (lambda: npu_combine_tensors([x, x.half()]), "ERR00002"),
        (lambda: npu_combine_tensors([x.int()]), "ERR00002"),
        (lambda: npu_combine_tensors([x, x.cpu()]), "ERR00003"),
        (lambda: npu_combine_tensors([x, ones(1, device="npu:1")]), "current device"),
        (lambda: npu_combine_tensors([x, big[::2]]), "ERR00003"),
        (lambda: get_part_combined_tensor(big, 5, 4), "ERR00003"),
        (lambda: change(x, big.half(), 0), "ERR00002"),
        (lambda: change(x, big, -1), "ERR00003"),
        (lambda: change(x, big, 5), "do not fit"),
        (lambda: change(x, big, 2**63 - 1), "do not fit"),
        (lambda: change(x, big[6:], 0), "do not fit"),
        (lambda: change(x, x, 0), "share one storage"),
        (lambda: change(x, big.cpu(), 0), "src must be on the npu device"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
        assert x.data_ptr() == address
