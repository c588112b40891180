import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import torch_npu
from operators.quantized import (
    FLOATS,
    HALVES,
    assert_close,
    fast_gelu,
    integers,
    on_npu,
    pack_int4,
    randn,
    scales,
    to_npu,
    transposed,
    truncated,
)
from support import LONG_SLEEP, cuda_only

gmm = torch_npu.npu_grouped_matmul
by_rows = functools.partial(on_npu, gmm, split_item=2, group_type=0, group_list_type=1)

SIZES = [5, 0, 33, 2]
COUNTS = torch.tensor(SIZES)
group_sizes = st.lists(st.sampled_from([0, 0, 1, 3, 8, 17, 130]), min_size=1, max_size=6)
widths = st.sampled_from([1, 7, 8, 24, 136])
floats = st.sampled_from([*FLOATS, torch.bfloat16])


def bias_dtype(dtype):
    return torch.float16 if dtype == torch.float16 else torch.float32


def group_list(sizes, as_counts):
    counts = torch.tensor(sizes)
    return {
        "group_list": counts if as_counts else counts.cumsum(0),
        "group_list_type": int(as_counts),
    }


def row_groups(x, weights, sizes):
    """Rows beyond the groups are zeros."""
    pieces = x.double()[: sum(sizes)].split(sizes)
    y = torch.cat([piece @ weight.double() for piece, weight in zip(pieces, weights, strict=True)])
    return F.pad(y, (0, 0, 0, len(x) - len(y)))


def per_row(values, sizes=SIZES):
    return values.double().repeat_interleave(torch.tensor(sizes), 0)


def litter(*shape, dtype):
    """The result will reuse this memory, which shows up what is left unwritten."""
    torch.full(shape, torch.nan, dtype=dtype, device="npu")


@given(group_sizes, st.sampled_from([0, 0, 9]), widths, widths, floats, *[st.booleans()] * 3)
def test_groups_of_rows(sizes, spare, k, n, dtype, as_counts, flipped, biased):
    x, weight = randn(sum(sizes) + spare, k, dtype=dtype), randn(len(sizes), k, n, dtype=dtype)
    bias = randn(len(sizes), n, dtype=bias_dtype(dtype))
    expected = row_groups(x, weight, sizes)
    if biased:
        expected[: sum(sizes)] += per_row(bias, sizes)
    litter(len(x), n, dtype=dtype)
    (y,) = by_rows(
        [x],
        [transposed(weight) if flipped else weight],
        bias=[bias] if biased else None,
        **group_list(sizes, as_counts),
    )
    assert_close(y, expected, dtype, roundings=2)
    assert not y[sum(sizes) :].any()


@given(group_sizes, st.sampled_from([0, 0, 9]), widths, widths, floats, st.booleans())
def test_groups_along_k(sizes, spare, m, n, dtype, as_counts):
    x, weight = (randn(sum(sizes) + spare, width, dtype=dtype) for width in (m, n))
    pieces = [one.double()[: sum(sizes)].split(sizes) for one in (x, weight)]
    litter(len(sizes), m, n, dtype=dtype)
    (y,) = on_npu(gmm, [x.T], [weight], split_item=3, group_type=2, **group_list(sizes, as_counts))
    assert_close(y, torch.stack([a.T @ b for a, b in zip(*pieces, strict=True)]), dtype)


def test_views_that_are_not_aligned():
    x = randn(40, 27, dtype=torch.bfloat16).npu()[:, 3:19]
    weight = randn(4, 16, 21, dtype=torch.bfloat16).npu()[..., 1:9]
    options = {"split_item": 2, "group_list": COUNTS.npu(), "group_list_type": 1}
    (y,) = gmm([x], [weight], group_type=0, **options)
    assert_close(y.cpu(), row_groups(x.cpu(), weight.cpu(), SIZES), torch.bfloat16)
    (grams,) = gmm([x.T], [x], group_type=2, **options)
    expected = torch.stack([piece.T @ piece for piece in x.cpu().double().split(SIZES)])
    assert_close(grams.cpu(), expected, torch.bfloat16)


def test_1024_groups():
    x, weight = randn(1024, 8, dtype=torch.bfloat16), randn(1024, 8, 8, dtype=torch.bfloat16)
    (y,) = by_rows([x], [weight], group_list=torch.ones(1024, dtype=torch.int64))
    assert_close(y, (x.double()[:, None] @ weight.double())[:, 0], torch.bfloat16)


@pytest.mark.parametrize("dtype", FLOATS)
def test_independent_pairs(dtype):
    xs = [randn(2, 3, 5, dtype=dtype), randn(1, 0, 16, dtype=dtype), randn(4, 1, 8, dtype=dtype)]
    weights = [randn(x.shape[-1], n, dtype=dtype) for x, n in zip(xs, [4, 8, 3], strict=True)]
    biases = [randn(weight.shape[1], dtype=bias_dtype(dtype)) for weight in weights]
    results = on_npu(gmm, xs, weights, bias=biases, group_type=-1)
    for y, x, weight, bias in zip(results, xs, weights, biases, strict=True):
        assert_close(y, x.double() @ weight.double() + bias.double(), dtype)


@pytest.mark.filterwarnings("ignore:.*grouped-matmul-form")
@pytest.mark.parametrize(
    ("many_x", "many_weights", "split_item", "as_list"),
    list(itertools.product([False, True], [False, True], [0, 3], [False, True])),
)
def test_single_and_listed_tensors(many_x, many_weights, split_item, as_list):
    x, weight, ends = randn(40, 8), randn(4, 8, 6), COUNTS.cumsum(0)
    results = on_npu(
        gmm,
        list(x.split(SIZES)) if many_x else [x],
        list(weight) if many_weights else [weight],
        group_list=ends.tolist() if as_list else ends,
        split_item=split_item,
        group_type=None if as_list else 0,
    )
    assert [len(y) for y in results] == (SIZES if split_item == 0 else [40])
    assert_close(torch.cat(results), row_groups(x, weight, SIZES), torch.float32)


@pytest.mark.parametrize("unread", [{"group_type": 2}, {"group_list_type": 1}, {"act_type": 1}])
def test_arguments_that_a_list_of_ends_overrides_are_refused(unread):
    x, weight, ends = randn(40, 8), randn(4, 8, 6), COUNTS.cumsum(0).tolist()
    [name] = unread
    with pytest.raises(RuntimeError, match=f"{name} has no effect"):
        on_npu(gmm, [x], list(weight), group_list=ends, split_item=3, **unread)


def test_groups_named_by_pairs():
    x, weight = integers(10, 16), integers(3, 16, 8)
    pairs = torch.tensor([[2, 6], [0, 4], [1, 0]])
    (y,) = by_rows([x], [weight], group_list=pairs, group_list_type=2, output_dtype=torch.int32)
    assert_close(y, row_groups(x, weight[[2, 0]], [6, 4]), torch.int32)


@pytest.mark.parametrize("bias_type", [torch.int32, torch.float32])
@pytest.mark.parametrize(
    ("act_type", "act"),
    [
        (0, lambda y: y),
        (1, F.relu),
        (2, functools.partial(F.gelu, approximate="tanh")),
        (4, fast_gelu),
        (5, F.silu),
    ],
)
def test_int8_with_a_scale_for_each_token(bias_type, act_type, act):
    x, weight = integers(40, 24), integers(4, 24, 10)
    scale, token_scale = scales(4, 10), scales(40)
    bias = integers(4, 10, bits=14, dtype=bias_type) if bias_type == torch.int32 else randn(4, 10)
    sums, factors = row_groups(x, weight, SIZES), per_row(scale) * token_scale[:, None]
    expected = sums * factors + per_row(bias) * (factors if bias_type == torch.int32 else 1)
    (y,) = by_rows(
        [x],
        [weight],
        bias=[bias],
        scale=[scale],
        per_token_scale=[token_scale],
        group_list=COUNTS,
        act_type=act_type,
        output_dtype=torch.float16,
    )
    assert_close(y, act(expected), torch.float16)


def test_int8_gives_int8_by_default():
    x, weight, scale = integers(40, 24), integers(4, 24, 10), truncated(scales(4, 10, size=0.003))
    (y,) = by_rows([x], [weight], scale=[scale.view(torch.int32).long()], group_list=COUNTS)
    assert_close(y, row_groups(x, weight, SIZES) * per_row(scale), torch.int8)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("runs", [(), (2,)])
@pytest.mark.parametrize("store", [torch.clone, pack_int4, lambda weight: pack_int4(weight.mT).mT])
def test_quantized_weights(dtype, runs, store):
    x, weight = randn(40, 32, dtype=dtype), integers(4, 32, 16, bits=4)
    scale, offset = scales(4, *runs, 16, dtype=dtype), randn(4, *runs, 16, dtype=dtype)
    shape = (4, *(runs or [1]), -1, 16)
    exact = (weight.view(shape) + offset.double().view(shape)) * scale.double().view(shape)
    (y,) = by_rows(
        [x], [store(weight)], antiquant_scale=[scale], antiquant_offset=[offset], group_list=COUNTS
    )
    assert_close(y, row_groups(x, exact.flatten(1, 2), SIZES), dtype, roundings=2)


def test_autocast_changes_nothing():
    x, weight = randn(40, 8), randn(4, 8, 8)
    with torch.autocast("npu", torch.bfloat16):
        (y,) = by_rows([x], [weight], bias=[torch.zeros(4, 8)], group_list=COUNTS)
    assert_close(y, row_groups(x, weight, SIZES), torch.float32)


def test_there_is_no_gradient():
    (y,) = gmm([randn(3, 8).npu().requires_grad_()], [randn(8, 8).npu()], group_type=-1)
    with pytest.raises(RuntimeError, match="not implemented"):
        y.sum().backward()


@cuda_only
def test_the_host_does_not_wait_for_group_list():
    x, weight, counts = to_npu(
        (randn(40, 16, dtype=torch.bfloat16), randn(4, 16, 8, dtype=torch.bfloat16), COUNTS)
    )

    def multiply():
        (y,) = gmm([x], [weight], group_list=counts, split_item=2, group_type=0, group_list_type=1)
        gmm([x.T], [y], group_list=counts, split_item=2, group_type=2, group_list_type=1)

    multiply()  # Loading a kernel may wait.
    torch.npu._sleep(LONG_SLEEP)
    multiply()
    assert not torch.npu.current_stream().query()
    torch.npu.synchronize()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_bad_group_list_is_reported_however_busy_the_stream_is(dtype):
    x, weight = randn(40, 16, dtype=dtype).npu(), randn(4, 16, 8, dtype=dtype).npu()
    ends = torch.tensor([5, -3, 2**62, 2**62]).npu()
    torch.npu._sleep(20_000_000)
    with pytest.raises(RuntimeError, match=r"npu_grouped_matmul.*group_list.* -3"):
        gmm([x], [weight], group_list=ends, split_item=2, group_type=0)
        torch.npu.synchronize()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group_type": None}, "Requires manual passing group_type"),
        ({"group_type": 1}, "The group type must be"),
        ({"group_type": -1}, "split_item must be 0 or 1"),
        ({"split_item": 4}, "split_item must be"),
        ({"group_list_type": 3}, "group_list_type must be"),
        ({"group_list": None}, "one tensor with a group_list"),
        ({"group_list": COUNTS.int()}, "group_list must be int64"),
        ({"group_list": COUNTS[:3]}, r"group_list must have shape \[4\]"),
        ({"group_list": COUNTS + 1}, "runs past the 40 rows"),
        ({"group_list": -COUNTS}, "negative size"),
        ({"group_list_type": 0}, "entries are cumulative"),
        ({"group_list": torch.full((4, 2), 4), "group_list_type": 2}, "names group 4"),
        ({"x": []}, "x must hold a tensor"),
        ({"weight": []}, "weight must hold a tensor"),
        ({"weight": [randn(4, 9, 8)]}, "with K = 8"),
        ({"weight": [randn(4, 8, 8).half()]}, "weight must be float32"),
        ({"weight": [integers(4, 8, 8)]}, "antiquant_scale is required"),
        ({"x": [integers(40, 8)], "weight": [integers(4, 8, 8)]}, "need a scale"),
        ({"bias": [randn(8)]}, r"bias must have shape \[4, 8\]"),
        ({"bias": [randn(8)] * 4}, "bias must hold 1 tensors"),
        ({"scale": [randn(4, 8)]}, "scale is not supported with float inputs"),
        ({"per_token_scale": [randn(40)]}, "per_token_scale is not supported"),
        ({"offset": [randn(4, 8)]}, "offset is not supported"),
        ({"act_type": 1}, "act_type is not supported"),
        ({"output_dtype": torch.float16}, "output_dtype must be float32"),
        ({"x_dtype": 296}, "which a float32 x cannot hold"),
    ],
)
def test_refusals(change, message):
    arguments = {"x": [randn(40, 8)], "weight": [randn(4, 8, 8)], "group_list": COUNTS} | change
    with pytest.raises(RuntimeError, match=message):
        by_rows(**arguments)


def test_group_list_must_be_on_the_device():
    with pytest.raises(RuntimeError, match="group_list must be on the npu device"):
        gmm([randn(40, 8).npu()], [randn(4, 8, 8).npu()], group_list=COUNTS, group_type=0)


@pytest.mark.parametrize(
    ("rule", "call"),
    [
        (
            "matmul-size",
            lambda: gmm(*to_npu(([randn(1, 65536)], [randn(65536, 2)])), group_type=-1),
        ),
        (
            "matmul-bias-dtype",
            lambda: gmm(
                *to_npu([[randn(2, 2).bfloat16()]] * 2),
                bias=[randn(2).bfloat16().npu()],
                group_type=-1,
            ),
        ),
        ("grouped-matmul-form", lambda: gmm(*to_npu([[randn(2, 2).T]] * 2), group_type=-1)),
    ],
)
def test_limits_warn(rule, call):
    with pytest.warns(UserWarning, match=rule):
        call()
