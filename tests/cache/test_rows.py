"""Rows to and from indexed places: quantised, in lists, on copies, and in ATB's forms."""

import pytest
import torch

import torch_npu
from operators.quantized import (
    assert_close,
    check_gradients,
    integers,
    on_npu,
    randn,
    scales,
    to_npu,
)
from operators.sweep import assert_same, each_example, outcome, tensors_in
from torch_npu._records import record_of

pytestmark = pytest.mark.filterwarnings("ignore:.*chip rule .*-form")

F16 = torch.float16


FUNCTIONAL = [
    torch_npu.npu_add_rms_norm_v2_functional,
    torch_npu.npu_gather_pa_kv_cache_functional,
    torch_npu.npu_kv_rmsnorm_rope_cache_v2_functional,
    torch_npu.npu_mla_prolog_v3_functional,
    torch_npu.npu_qkv_rms_norm_rope_cache_functional,
    torch_npu.npu_recurrent_gated_delta_rule_functional,
    torch_npu.npu_scatter_pa_kv_cache_functional,
]


@each_example(lambda example: example.record.op.overloadpacket in FUNCTIONAL)
@pytest.mark.filterwarnings("ignore")
def test_a_functional_form_returns_what_the_other_writes(example):
    name = example.record.name.removeprefix("npu::").removesuffix("_functional")
    expected = outcome(record_of(getattr(torch_npu, name).default), example.on("npu"))
    assert_same(tensors_in(outcome(example.record, example.on("npu"))), tensors_in(expected))


@pytest.mark.parametrize("in_place", [False, True])
def test_quantised_updates(in_place):
    table, updates = integers(3, 2, 6, 32), randn(2, 2, 3, 32, dtype=F16)
    scale, zero, pairs = scales(1, 1, 32), integers(32, bits=4).int(), [[2, 3], [0, 1]]
    expected = table.double()
    for (item, start), rows in zip(pairs, updates, strict=True):
        expected[item, :, start : start + 3] = rows.double() / scale + zero
    given = to_npu([table, torch.tensor(pairs).int(), updates, scale, zero])
    result = (torch_npu.npu_quant_scatter_ if in_place else torch_npu.npu_quant_scatter)(*given)
    assert_close(result.cpu(), expected, torch.int8)
    assert torch.equal(given[0].cpu(), result.cpu() if in_place else table)


@pytest.mark.parametrize("axis", [-1, -2])
def test_a_list_of_tensors(axis):
    tensors, starts, mask = list(randn(3, 2, 5, 6)), [3, 99, 0], [1, 0, 1]
    updates = randn(3, 2, 5, 6).narrow(axis, 0, 2)
    expected = [one.clone() for one in tensors]
    for i in (0, 2):
        expected[i].narrow(axis, starts[i], 2).copy_(updates[i])
    given = to_npu([tensors, torch.tensor(starts), updates, torch.tensor(mask).byte()])
    assert_same(on_npu(torch_npu.npu_scatter_list, *given, axis=axis), expected)
    assert_same([one.cpu() for one in given[0]], tensors)
    torch_npu.npu_scatter_list_(*given, axis=axis)
    assert_same([one.cpu() for one in given[0]], expected)


def test_rows_by_number():
    index = torch.tensor([[4, 0, 4], [2, 4, 1]])
    check_gradients(
        lambda table: torch_npu.npu_gather_sparse_index(table, index.npu()),
        lambda table: table[index],
        [randn(5, 2, 3, dtype=F16)],
    )
    flags = randn(5, 3) > 0
    assert torch.equal(on_npu(torch_npu.npu_gather_sparse_index, flags, index.int()), flags[index])
    counts = on_npu(torch_npu.npu_gather_sparse_index_backward, torch.ones(2, 3), [5], index)
    assert counts.tolist() == [1, 1, 1, 0, 3]


@pytest.mark.parametrize("cumulative", [False, True])
def test_atb_stores_keys_and_loads_sequences(cumulative):
    keys, slots = randn(7, 2, 8, dtype=F16), torch.tensor([8, 9, 10, 11, 0, 4, 5]).int()
    cache, values = torch.zeros(3, 4, 2, 8, dtype=F16).npu(), randn(3, 4, 1, 16, dtype=F16)
    torch_npu._npu_reshape_and_cache_siso(keys.npu(), cache, slots.npu())
    lengths = torch.tensor([0, 5, 7] if cumulative else [5, 2]).int()
    given = cache, values, torch.tensor([[2, 0], [0, 1]]).int(), lengths
    options = {"seq_starts": torch.tensor([0, 4]).int(), "cumsum": cumulative}
    expected = keys, values.flatten(0, 1)[slots]
    assert_same(on_npu(torch_npu.atb.npu_paged_cache_load, *given, **options), expected)
    options |= {"key": torch.zeros_like(keys), "value": torch.zeros_like(expected[1])}
    assert_same(on_npu(torch_npu.atb.npu_paged_cache_load, *given, **options), expected)
