"""Grouped products at the sizes and layouts where a GPU's tiles begin and end."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_npu

SIZES = st.lists(
    st.sampled_from([0, 1, 17, 64, 97, 130, 200, 450, 651, 900]), min_size=1, max_size=5
)
WIDTHS = st.sampled_from([16, 80, 144, 272])
HALVES = st.sampled_from([torch.float16, torch.bfloat16])


def close(actual, exact):
    bound = 2 * torch.finfo(actual.dtype).eps * exact.abs().max()
    return bool(((actual.cpu().double() - exact).abs() <= bound).all())


@settings(max_examples=40)
@given(
    SIZES,
    WIDTHS,
    WIDTHS,
    HALVES,
    st.sampled_from([None, torch.int8, torch.float8_e4m3fn]),
    st.booleans(),
    st.booleans(),
)
def test_groups_of_rows(sizes, inputs, outputs, result, narrow, transposed, biased):
    torch.manual_seed(inputs + outputs)
    groups, rows = len(sizes), sum(sizes) + 3
    x = (torch.randn(rows, inputs) * 8).to(narrow or result)
    weight = (torch.randn(groups, outputs, inputs) * 8).to(narrow or result).mT
    group = torch.arange(groups).repeat_interleave(torch.tensor(sizes))
    parts = x.double()[:-3].split(sizes)
    exact = torch.cat([part @ one.double() for part, one in zip(parts, weight, strict=True)])
    options = {}
    if biased and narrow != torch.float8_e4m3fn:
        wide = torch.float32 if result == torch.bfloat16 else result
        bias = (torch.randn(groups, outputs) * 500).to(torch.int32 if narrow else wide)
        exact += bias[group]
        options["bias"] = [bias.npu()]
    if narrow:
        scale, token_scale = torch.rand(groups, outputs), torch.rand(rows)
        exact *= scale[group] * token_scale[:-3, None]
        options |= {"scale": [scale.npu()], "per_token_scale": [token_scale.npu()]}
        options["output_dtype"] = result

    lying = weight.mT.npu().mT if transposed else weight.contiguous().npu()
    (y,) = torch_npu.npu_grouped_matmul(
        [x.npu()],
        [lying],
        group_list=torch.tensor(sizes).npu(),
        split_item=2,
        group_type=0,
        group_list_type=1,
        **options,
    )
    assert close(y, torch.cat([exact, exact.new_zeros(3, outputs)]))


@settings(max_examples=20)
@given(SIZES, WIDTHS, WIDTHS, HALVES)
def test_groups_along_k_read_only_their_rows(sizes, inputs, outputs, dtype):
    torch.manual_seed(inputs + outputs)
    x, grad = (torch.randn(sum(sizes) + 3, width).to(dtype) for width in (inputs, outputs))
    x[-3:] = grad[-3:] = torch.nan
    pairs = zip(x.double()[:-3].split(sizes), grad.double()[:-3].split(sizes), strict=True)
    (y,) = torch_npu.npu_grouped_matmul(
        [x.npu().T],
        [grad.npu()],
        group_list=torch.tensor(sizes).npu(),
        split_item=2,
        group_type=2,
        group_list_type=1,
    )
    assert close(y, torch.stack([left.T @ right for left, right in pairs]))
