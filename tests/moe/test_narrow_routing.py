"""The 950's forms of npu_moe_init_routing_v2."""

import numpy as np
import pytest
import torch

import torch_npu
from operators.narrow import E2M1, E4M3, E5M2, HIF8, assert_bits, mx, raw

TOKENS, TOPK, EXPERTS = 7, 3, 4


def route(x, **options):
    """The rows and their scales, and the token of each row."""
    experts = torch.randint(EXPERTS, (TOKENS, TOPK), dtype=torch.int32)
    options |= {"expert_num": EXPERTS, "expert_tokens_num_type": 1, "expert_tokens_num_flag": True}
    rows, places, counts, scales = torch_npu.npu_moe_init_routing_v2(
        x.npu(), experts.npu(), **options
    )
    order = experts.flatten().argsort(stable=True)
    assert places.tolist() == order.argsort().tolist()
    assert counts.tolist() == experts.flatten().bincount(minlength=EXPERTS).tolist()
    return rows, scales, (order // TOPK).numpy()


@pytest.mark.parametrize(("mode", "dtype"), [(2, E5M2), (3, E4M3), (9, E2M1)])
def test_rows_are_quantised_to_mx(mode, dtype):
    x = torch.randn(TOKENS, 96).bfloat16()
    rows, scales, tokens = route(x, quant_mode=mode)
    codes, powers = mx(x, dtype, scale_alg=int(mode != 9))
    assert scales.dtype == (torch.uint8 if mode == 9 else torch.float8_e8m0fnu)
    assert_bits(
        [rows, scales], [codes[tokens], (powers if mode == 9 else powers.reshape(-1, 4))[tokens]]
    )


def test_a_float16_scale_rounds_up_only_for_the_bits_of_bfloat16():
    x = torch.zeros(TOKENS, 64).half()
    x[:, 0], x[:, 32] = 449, 450
    assert raw(route(x, quant_mode=3)[1])[0].tolist() == [127, 128]


@pytest.mark.parametrize(
    ("dtype", "named", "shape"),
    [
        (torch.float8_e4m3fn, None, (1, 2)),
        (torch.uint8, E2M1, (2, 2)),
        (torch.uint8, HIF8, ()),
        (torch.int8, torch.int8, ()),
    ],
)
def test_codes_move_with_their_scales(dtype, named, shape):
    x = torch.randint(256, (TOKENS, 50), dtype=torch.uint8).view(dtype)
    scale = torch.randint(256, (TOKENS, *shape), dtype=torch.uint8 if shape else torch.float32)
    rows, scales, tokens = route(x, scale=scale.npu(), x_dtype=named)
    assert rows.dtype == dtype
    assert_bits([rows, scales], [raw(x)[tokens], np.asarray(scale)[tokens]])
