import copy
import json

import pytest
import torch
import torch.nn.functional as F

import torch_npu
from support import run_process


def test_products_refuse_float64_and_sums_do_not():
    x = torch.eye(2, dtype=torch.float64, device="npu")
    for product in (torch.matmul, F.linear, lambda a, b: a @ b[0], lambda a, b: a[None] @ b[None]):
        with pytest.raises(RuntimeError, match=r"not implemented for DT_DOUBLE.*float64-matmul"):
            product(x, x)
    assert (x * x).sum().item() == 2
    assert (x.float() @ x.float() * torch.tensor(2, dtype=torch.float64)).sum().item() == 4


@pytest.mark.parametrize(
    ("rank", "layout"), [(4, torch.channels_last), (5, torch.channels_last_3d)]
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_channels_last_is_refused_where_it_is_asked_for(rank, layout, mode):
    with mode():
        x = torch.ones([2] * rank, device="npu")
        for call in (
            lambda: torch.empty(x.shape, device="npu", memory_format=layout),
            lambda: x.to(memory_format=layout),
            lambda: x.cpu().to("npu", memory_format=layout),
            lambda: x.contiguous(memory_format=layout),
        ):
            with pytest.raises(RuntimeError, match="channels-last"):
                call()
        already = x.movedim(-1, 1)
        assert already.contiguous(memory_format=layout) is already


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_permuted_images_are_not_taken_for_channels_last(on_side_stream):
    def run(device):
        crop = images.to(device).requires_grad_().permute(0, 3, 1, 2)[:, :, 1:, 1:]
        results = [
            images.permute(0, 3, 1, 2)[:, :, 1:].to(device),
            torch.zeros_like(crop),
            copy.deepcopy(crop.detach()),
            crop.clone(),
            crop.half().float(),
            torch.cat([crop, crop]),
            F.pad(crop, (1, 1)),
            F.group_norm(crop, 2),
            F.instance_norm(crop),
            F.batch_norm(crop, None, None, training=True),
            F.max_pool2d(crop, 2),
            F.adaptive_avg_pool2d(crop, 1),
            F.interpolate(crop, scale_factor=2),
            F.pixel_shuffle(crop, 2),
            F.conv2d(crop, torch.ones(1, 4, 1, 1, device=device)),
        ]
        (gradient,) = torch.autograd.grad(sum(result.sum() for result in results), crop)
        return [tensor.detach().cpu() for tensor in (*results, gradient)]

    images = torch.rand(2, 5, 5, 4)
    with torch.npu.stream(torch.npu.Stream() if on_side_stream else None):
        actual = run("npu")
    torch.testing.assert_close(actual, run("cpu"), atol=1e-2, rtol=1e-2)


def test_an_operator_that_ascend_runs_on_the_cpu(monkeypatch):
    x = torch.full((2,), 3.0, device="npu")
    with pytest.warns(UserWarning, match="aten::hypot.*will fall back to run on the CPU"):
        assert torch.hypot(x, x + 1).tolist() == [5, 5]
    monkeypatch.setenv("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")
    with pytest.raises(RuntimeError, match=r"aten::fmax.*TORCH_NPU_FALLBACK_CPU_DISABLE"):
        torch.fmax(x, x)


def test_what_our_operators_are_made_of_meets_no_rule(found):
    query = torch.rand(1, 2, 4, 8, device="npu")
    _, row_max, *_ = torch_npu.npu_fusion_attention(query, query, query, 2, "BNSD")
    assert row_max.isfinite().all().item() and not found  # Finding the maxima calls fmin.
    torch.fmin(query, query)
    assert found.ids() == ["cpu-fallback"]


def test_a_check_goes_on_after_a_refusal(found):
    wide = torch.eye(2, dtype=torch.float64).npu()
    with torch.npu.stream(torch.npu.Stream()):
        torch.npu.synchronize()
        assert (wide @ wide).sum().item() == 2
    assert wide.view([1] * 7 + [2, 2]).sum().item() == 2
    assert wide.float().double().dtype == torch.float32
    assert found.ids() == ["float64-matmul", "max-rank", "float64-cast"]
    assert "8 dimensions" in found[1]["evidence"][0]["what"]


# One interpreter forks for each setting, which is read when torch_npu is imported.
MATRIX = """
import json, os, re, sys, warnings
import torch

def ids_met():
    import anynpu.ops, torch_npu
    ones = lambda dtype: torch.ones(2, 4).to(dtype).to("npu").clone()
    experts = torch.tensor([[0], [1]], dtype=torch.int32, device="npu")
    tokens = ones(torch.float32).requires_grad_()
    order = experts[:, 0]
    probes = [
        lambda: ones(torch.bfloat16).float().sum(),
        lambda: torch_npu.npu_moe_token_permute(tokens, experts)[0].sum().backward(),
        lambda: ones(torch.bfloat16).sum(),
        lambda: torch_npu.npu_swiglu(ones(torch.bfloat16)),
        lambda: ones(torch.float8_e5m2) != 0,
        lambda: anynpu.ops.moe_token_permute_with_ep(tokens, experts, range=(0, 2)),
        lambda: anynpu.ops.moe_token_permute_with_ep_grad(tokens.detach(), order, range=(0, 2)),
        lambda: ones(torch.float64) @ ones(torch.float64).T,
    ]
    met = []
    for probe in probes:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            try:
                probe()
            except (RuntimeError, UserWarning) as error:
                mark = "?" if isinstance(error, UserWarning) else ""
                met.append(re.search(r"chip rule (.*?)]", str(error))[1] + mark)
    return " ".join(met)

for setting in json.loads(sys.argv[1]):
    if os.fork() == 0:
        os.environ.update(setting)
        print(ids_met(), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
"""
OLD = "bfloat16 bfloat16 float8? missing-operator missing-operator float64-matmul"
EXPECTED = [
    ({"ANYNPU_CHIP": "Ascend910A"}, "cast-dtype " + OLD),
    ({"ANYNPU_CHIP": "310P"}, "unlisted-call? " + OLD),
    ({"ANYNPU_CHIP": "A2"}, "float8? float64-matmul"),
    ({"ANYNPU_CHIP": "A3"}, "float8? float64-matmul"),
    ({"ANYNPU_CHIP": "950"}, "float64-matmul"),
    ({"ANYNPU_RULES": "warn"}, "float8? float64-matmul?"),
    ({"ANYNPU_CHIP": "310P", "ANYNPU_RULES": "off"}, ""),
    (
        {"ANYNPU_CHIP": "310P", "ANYNPU_WAIVE": " Float8, missing-operator,bfloat16"},
        "float64-matmul",
    ),
]


def test_the_rules_of_each_chip_and_waivers():
    settings = json.dumps([setting for setting, _ in EXPECTED])
    done = run_process("-c", MATRIX, settings, TORCH_DEVICE_BACKEND_AUTOLOAD=0)
    assert done.stdout.splitlines() == [ids for _, ids in EXPECTED]
