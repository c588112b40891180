"""The table of the standard operators' limits: its claims, and where it holds."""

import json
import os
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F

from anynpu import _limits
from anynpu._record import script
from support import ROOT, host_only, run_process
from torch_npu import _watch

SAMPLES = json.loads((ROOT / "tests/vectors/standard-ops.json").read_text())
RIGHT = {"accept": {"accept"}, "refuse": {"refuse"}, "warn": {"warn", "refuse"}}


def outcomes(expressions, *how, **variables):
    program = ROOT / "tests/limits/outcomes.py"
    lines = run_process(program, json.dumps(list(expressions)), *how, **variables).stdout
    return dict(zip(expressions, lines.splitlines(), strict=True))


def ones(dtype, *shape):
    return torch.ones(shape or (2, 2)).to(dtype).npu()


@pytest.fixture
def met():
    """The ids of the rules that calls meet. Unlike a warning, each is told every time."""
    ids = []

    def receive(finding):
        ids.append(finding["id"])

    _watch.start(receive, collects=True)
    yield ids
    _watch.stop(receive)


@pytest.mark.parametrize("chip", sorted({case["chip"] for case in SAMPLES}))
def test_the_samples(chip):
    expected = {case["expr"]: case["expect"] for case in SAMPLES if case["chip"] == chip}
    seen = outcomes(expected, ANYNPU_CHIP=chip)
    assert {k: v for k, v in seen.items() if v.split()[0] not in RIGHT[expected[k]]} == {}


CALLS = {
    "t(torch.int32, 2, 2) @ t(torch.int32, 2, 2)": "refuse operator-dtype",
    "t(torch.float64, 2, 2) @ t(torch.float64, 2, 2)": "refuse float64-matmul",
    "t(torch.float64, 2, 2).repeat_interleave(2, 1)": "refuse operator-dtype",
    "t(torch.float64, 2, 2).sort(stable=True)": "refuse operator-dtype",
    "t(torch.float64, 2, 2).sort()": "warn unlisted-call",
    "t(torch.float8_e5m2, 2).float()": "refuse cast-dtype",
    "torch_npu.npu_dtype_cast(t(torch.float32, 2), torch.float8_e5m2)": "refuse cast-dtype",
    "torch.zeros(2, dtype=torch.uint64, device='npu')": "refuse operator-dtype",
    "torch.zeros_like(t(torch.uint64, 2), dtype=torch.int64)": "accept",
    "F.interpolate(t(torch.float64, 1, 1, 2, 2), 4, mode='bilinear')": "refuse operator-dtype",
    "F.scaled_dot_product_attention(*[t(torch.half, 1, 1, 2, 2)] * 3, t(torch.float32, 2, 2))": (
        "refuse operator-dtype"
    ),
    "torch.zeros(2**24, dtype=torch.uint32, device='npu')": "refuse operator-dtype",
    "torch.isfinite(t(torch.complex64, 2))": "warn unlisted-call",
    "torch.fmax(t(torch.float32, 2), t(torch.float32, 2))": "warn cpu-fallback",
    "torch.stack([t(torch.int16, 2), t(torch.int16, 2)]).square()": "accept",
}


def test_compiled_code_meets_the_same_limits():
    assert outcomes(CALLS, "compiled") == outcomes(CALLS) == CALLS


def test_other_chips_borrow_refusals_as_warnings():
    calls = {
        "t(torch.complex64, 4)[t(torch.int64, 2)]": "warn unlisted-call",
        "t(torch.uint8, 2).masked_fill(t(torch.bool, 2), 0)": "refuse operator-dtype",
        "torch.cat([t(torch.float8_e5m2, 2)] * 2).float()": "accept",
        "t(torch.uint8, 2).view(torch.float8_e8m0fnu).zero_()": "accept",
        "t(torch.float64, 2) == 1": "accept",
    }
    assert outcomes(calls, ANYNPU_CHIP="950") == calls


def test_waivers_and_the_warn_mode():
    calls = {
        "torch.cat([t(torch.uint64, 2)] * 2)": "warn operator-dtype",
        "t(torch.float8_e5m2, 2).float()": "accept",
        "t(torch.int8, 2).sign()": "accept",
    }
    assert outcomes(calls, ANYNPU_RULES="warn", ANYNPU_WAIVE="float8,unlisted-call") == calls


def test_a_refusal_has_ascends_three_lines():
    with pytest.raises(RuntimeError) as caught:
        torch.cat([ones(torch.int64), ones(torch.complex128)])
    call, code, cause = str(caught.value).splitlines()
    assert call.endswith("NPU function error: call aclnnCat failed, error code is 161002")
    assert code.endswith("ERR00100 PTA call acl api failed")
    assert "(EZ1001): tensor 1 not implemented for DT_COMPLEX128, should be in dtype" in cause
    assert "DT_BOOL,DT_COMPLEX64,]" in cause and cause.endswith("[chip rule operator-dtype]")


def test_a_doubt_warns_once_for_an_operator_and_a_dtype():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for dtype in (torch.uint8, torch.int8, torch.uint8):
            assert ones(dtype).erfc().max().item() == pytest.approx(0.1573, abs=1e-4)
            ones(dtype).erfc()
    assert ["not on upstream's support list" in str(one.message) for one in caught] == [True] * 2


def test_the_kernels_lists_do_not_bind_with_jit_compile(met):
    torch.npu.set_compile_mode(jit_compile=True)
    try:
        assert ones(torch.bool).cumprod(0).sum().item() == 4
    finally:
        torch.npu.set_compile_mode(jit_compile=False)
    assert met == ["unlisted-call"]


def test_the_c_api_casts_as_the_chip_does():
    code = """if True:
        from acl_device import Device
        with Device() as device:
            acl, address = device.acl, device.allocate(16)
            for source in ("float16", "bfloat16"):
                x = device.describe(source, [2], address)
                y = device.describe("int8", [2], address + 8)
                print(device.plan("Cast", x, acl.ACL_INT8, y).status)
            print(acl.message())
    """
    path = os.pathsep.join([str(ROOT / "tests/capi"), *sys.path])
    said = run_process("-c", code, ANYNPU_CHIP="Ascend910A", PYTHONPATH=path).stdout
    assert said.startswith("0\n161002\naclnnCast: self not implemented for DT_BFLOAT16, should be")


def test_a_graph_refuses_as_it_captures():
    flags, graph = ones(torch.bool), torch.npu.NPUGraph()
    with pytest.raises(RuntimeError, match="aclnnCumprod"), torch.npu.graph(graph):
        flags.cumprod(0)


def test_a_side_stream_refuses_at_the_call():
    flags = ones(torch.bool)
    with torch.npu.stream(torch.npu.Stream()), pytest.raises(RuntimeError, match="DT_BOOL"):
        torch.npu._sleep(10_000_000)
        flags.cumprod(0)
    torch.npu.synchronize()


def test_the_parts_of_what_is_one_kernel_on_ascend_are_not_judged(met):
    x = torch.eye(2, device="npu")
    assert torch.inverse(x).sum().item() == torch.slogdet(x).sign.item() * 2
    torch.linalg.cholesky(x), x.nanmedian(0), torch.fft.fftshift(ones(torch.complex64))
    torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2).npu())(x).sum().backward()
    F.scaled_dot_product_attention(*[x[None, None].requires_grad_()] * 3).sum().backward()
    F.gelu(x.requires_grad_()).relu().sum().backward()
    assert met == []
    torch.linalg.inv(x)
    assert met == ["cpu-fallback"]


def test_a_backward_pass_is_not_held_to_the_support_list(met):
    x = ones(torch.float64).requires_grad_()
    x.clamp(0, 2).amax().backward()
    x.std().backward()
    assert met == ["unlisted-call"]


def test_scatter_reduce_stays_on_the_device_only_for_a_float32_sum(met):
    x, index = ones(torch.float32), ones(torch.int64)
    x.scatter_reduce(0, index, x, "sum"), x.scatter_add(0, index, x)
    assert met == []
    x.scatter_reduce(0, index, x, "amax"), x.half().scatter_reduce_(0, index, x.half(), "sum")
    x.scatter_reduce(0, index, x, "sum", include_self=False)
    assert met == ["cpu-fallback"] * 3


def test_where_and_isin_are_documented_up_to_7_dimensions(met):
    x = ones(torch.float32, *[1] * 8)
    torch.where(x[0] > 0, x[0], 0), torch.isin(x[0], x)
    assert met == []
    torch.where(x > 0, x, 0), torch.isin(x, x[0])
    assert met == ["operator-rank"] * 2


def test_a_fractional_correction_is_made_on_the_cpu(met):
    ones(torch.float32).std(correction=2)
    ones(torch.float32).var(correction=0.5)
    assert met == ["cpu-fallback"]


def test_every_claim_names_operators_and_a_source_that_exist():
    newer = {"_scaled_grouped_mm_v2", "_scaled_mm_v2", "hash_tensor"}  # Than some releases.
    for claim in _limits.claims():
        assert claim.source.description and claim.source.id in str(claim)
        for name in set(claim.operators) - newer - {"cast"}:
            family, _, overload = name.partition(".")
            packet = getattr(torch.ops.aten, family, None) or getattr(torch.ops.aten, family + "_")
            assert overload in ("", *packet.overloads()), name
    assert {claim.source.id for claim in _limits.claims("cast-dtype")} >= {"LlamaFactory#4165"}


@host_only  # A GPU would load thousands of kernels.
def test_every_probe_meets_what_the_table_says(met):
    """Also finds an operator with a kernel of its own that forgets the table."""
    kinds = {"unlisted-call": "warns", "float8": "warns", "cpu-fallback": "falls-back"}
    wrong = {}
    for name, call in script.probes().items():
        for dtype in script.DTYPES[:12]:
            met.clear()
            error = script.run(call, dtype, "npu")
            seen = {kinds.get(rule, "refuses") for rule in met} or {"accepts"}
            if error is None and seen != {_limits.verdict(name, dtype, "A2")}:
                wrong.setdefault(name, []).append((dtype, *met))
    assert wrong == {}


def test_every_operator_with_a_list_can_be_recorded():
    listed = {name for claim in _limits.claims() if claim.dtypes for name in claim.operators}
    probed = {name.partition(".")[0] for name in script.probes()}
    assert {name for name in listed if "." not in name} <= probed
