"""softmax_max and softmax_sum are ordinary results: true, in stream order, and self-contained."""

import ctypes
import math

import pytest
import torch
from acl_library import library

import torch_npu
from attention.reference import assert_close, band, compressed, randn, reference

SCALE = 0.2
HEADS = 2
TOKENS = 70

every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def operands(dtype=torch.bfloat16, keys=TOKENS):
    return [randn(1, HEADS, n, 64, dtype=dtype).npu() for n in (TOKENS, keys, keys)]


def statistics(*inputs, **options):
    return torch_npu.npu_fusion_attention(*inputs, HEADS, "BNSD", scale=SCALE, **options)[1:3]


def expected_of(inputs, hidden=None):
    exact = reference(*(x.cpu() for x in inputs), SCALE, hidden)[1:]
    return [x.expand(-1, -1, -1, 8) for x in exact]


def check(actual, expected):
    for one, exact in zip(actual, expected, strict=True):
        assert_close(one, exact, torch.float32)


def through_the_c_api(tensor):
    acl, copy = library(), torch.empty(tensor.shape)
    torch.npu.synchronize()
    to, source = (ctypes.c_void_p(x.data_ptr()) for x in (copy, tensor))
    acl.ok(acl.aclrtMemcpy(to, copy.nbytes, source, copy.nbytes, acl.ACL_MEMCPY_DEVICE_TO_HOST))
    return copy


@every_dtype
@pytest.mark.parametrize("read", [lambda x: torch.from_dlpack(x).clone(), through_the_c_api])
def test_readers_of_the_bare_memory(read, dtype):
    inputs = operands(dtype)
    check(map(read, statistics(*inputs)), expected_of(inputs))


@every_dtype
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("spoil", [lambda x: x.fill_(1), lambda x: x.untyped_storage().resize_(0)])
def test_the_inputs_may_be_reused_at_once(spoil, masked, dtype):
    inputs = operands(dtype)
    hidden = torch.rand(TOKENS, TOKENS) < 0.5 if masked else None
    masks = {"atten_mask": hidden.npu()} if masked else {}
    expected = expected_of(inputs, hidden)
    actual = statistics(*inputs, **masks)
    for tensor in (*inputs, *masks.values()):
        spoil(tensor)
    check(actual, expected)


@every_dtype
def test_they_keep_no_input_alive(dtype):
    before = torch.npu.memory_allocated()
    kept = statistics(*operands(dtype, keys=4096))
    assert torch.npu.memory_allocated() - before < 2 * sum(x.nbytes for x in kept)


@every_dtype
def test_they_are_written_in_stream_order(dtype):
    inputs, later = operands(dtype), operands(dtype)
    statistics(*inputs)
    side = torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        torch.npu._sleep(50_000_000)
        inputs[1].copy_(later[1])
        actual = statistics(*inputs)
    torch.npu.current_stream().wait_stream(side)
    check(actual, expected_of([inputs[0], *later[1:]]))


@pytest.mark.filterwarnings("error:.*fall back")
@every_dtype
def test_each_replay_of_a_graph_writes_them(dtype):
    inputs, mask, graph = operands(dtype), compressed(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        actual = statistics(*inputs, atten_mask=mask, sparse_mode=3)
    for _ in range(2):
        inputs[1].normal_()
        expected = expected_of(inputs, band(TOKENS, TOKENS, 3))
        graph.replay()
        inputs[1].zero_()
        check(actual, expected)


def test_compiled_code_returns_and_uses_them():
    def both(*inputs):
        maxima, sums = statistics(*inputs)
        return maxima, sums.view(-1)

    inputs = operands()
    maxima, sums = torch.compile(both, fullgraph=True)(*inputs)
    check((maxima, sums.view_as(maxima)), expected_of(inputs))


@every_dtype
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("level", [0, 1, -16])
def test_equal_scores(level, masked, dtype):
    """Here the logsumexp is furthest from the maximum."""
    query, key, value = operands(dtype, keys=1000)
    masks = {"atten_mask": torch.zeros(TOKENS, 1000, dtype=torch.bool).npu()} if masked else {}
    maxima, sums = statistics(query.fill_(level), key.fill_(0.5), value, **masks)
    assert math.isclose(maxima.max(), 32 * level * SCALE, rel_tol=1e-6, abs_tol=1e-7)
    assert math.isclose(sums.min(), 1000, rel_tol=1e-4)
