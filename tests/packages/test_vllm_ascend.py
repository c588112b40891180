"""The stand-ins for vllm-ascend's kernels. tests/clients/serving has the client itself."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from anynpu._vllm_ascend import operators
from support import run_python

ops = torch.ops._C_ascend


@pytest.fixture(autouse=True, scope="module")
def registered():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        operators.register()


def assert_quantized(quantized, scale, expected):
    assert_close(scale.cpu().double(), expected.abs().amax(-1) / 127, rtol=1e-4, atol=0)
    error = quantized.cpu() - expected / scale.cpu()[:, None]
    assert quantized.dtype == torch.int8 and error.abs().max() < 0.51


def swiglu(values, limit):
    gate, up = values.chunk(2, -1)
    return F.silu(gate.clamp(max=limit or 1e30)) * up.clamp(-limit or -1e30, limit or 1e30)


def test_only_the_client_brings_them_and_with_one_notice(tmp_path):
    (tmp_path / "vllm_ascend").mkdir()
    (tmp_path / "vllm_ascend/__init__.py").touch()
    code = f"""
        import importlib.util, sys, pytest
        assert not hasattr(torch.ops._C_ascend, "moe_gating_top_k")
        assert importlib.util.find_spec("fla_npu") is None
        sys.path.insert(0, {str(tmp_path)!r})
        import vllm_ascend.vllm_ascend_C
        importlib.reload(vllm_ascend.vllm_ascend_C)
        assert torch.ops._C_ascend.get_physical_device_id(0) == 1
        from fla_npu.ops.ascendc import chunk_kda_fwd
        with pytest.raises(NotImplementedError, match="chunk_kda_fwd"):
            chunk_kda_fwd()
    """
    assert run_python(code, ASCEND_RT_VISIBLE_DEVICES=1).stderr.count("not being tested") == 1


def test_norms_are_right_and_trace_as_one_operator():
    x1, x2, gamma, beta = (torch.randn(shape) for shape in [(5, 32), (5, 32), 32, 32])
    arguments = [tensor.npu() for tensor in (x1, x2, gamma, beta)]
    y, _, total = ops.npu_add_rms_norm_bias(*arguments, 1e-3)
    assert_close((y.cpu(), total.cpu()), (F.rms_norm(x1 + x2, [32], gamma, 1e-3) + beta, x1 + x2))
    y, _ = ops.npu_gemma_rms_norm(x1.npu(), gamma.npu())
    assert_close(y.cpu(), F.rms_norm(x1, [32], gamma + 1, 1e-6))

    make_fx = torch.fx.experimental.proxy_tensor.make_fx
    traced = make_fx(ops.npu_add_rms_norm_bias, tracing_mode="symbolic")(*arguments)
    assert traced.code.count("torch.ops.") == traced.code.count("npu_add_rms_norm_bias.default")


def test_tokens_reach_the_experts_that_score_highest():
    logits, bias, x = torch.randn(6, 8), torch.randn(8), torch.randn(6, 16)
    groups = {"k_group": 1, "group_count": 1, "group_select_mode": 0}
    scaling = {"renorm": 1, "norm_type": 0, "routed_scaling_factor": 2.0, "eps": 1e-20}
    weights, experts, _ = ops.moe_gating_top_k(
        logits.npu(), k=2, out_flag=False, bias_opt=bias.npu(), **groups, **scaling
    )
    best = (logits.softmax(1) + bias).topk(2).indices
    assert_close(experts.cpu().long(), best)
    assert_close(weights.cpu(), 2 * logits.gather(1, best).softmax(1))

    counting = {"expert_tokens_num_type": 1, "expert_tokens_num_flag": True}
    rows, _, counts, _ = ops.npu_moe_init_routing_custom(
        x.npu(), experts, active_num=12, expert_num=8, active_expert_range=[0, 8], **counting
    )
    assert_close(rows.cpu(), x[best.flatten().argsort(stable=True) // 2])
    assert_close(counts.cpu(), best.flatten().bincount(minlength=8))


@pytest.mark.parametrize("limit", [0.0, 1.5])
def test_quantized_experts(limit):
    x, weight = (torch.randint(-9, 9, shape, dtype=torch.int8) for shape in [(7, 32), (3, 32, 64)])
    weight_scale, x_scale = torch.rand(3, 64) / 10, torch.rand(7) / 4
    ends, experts = torch.tensor([3, 3, 7]), [0, 0, 0, 2, 2, 2, 2]
    sums = torch.einsum("mk,mkn->mn", x.double(), weight[experts].double())
    expected = swiglu(sums * weight_scale[experts] * x_scale[:, None], limit)

    x, weight, weight_scale, x_scale, ends = (
        tensor.npu() for tensor in (x, weight, weight_scale, x_scale, ends)
    )
    y, scale, _ = ops.grouped_matmul_swiglu_quant_weight_nz(
        x, weight, weight_scale, x_scale, ends, swiglu_limit=limit
    )
    assert_quantized(y, scale, expected)
    y, scale, _ = ops.grouped_matmul_swiglu_quant_weight_nz_tensor_list(
        x, list(weight), list(weight_scale), x_scale, ends, swiglu_limit=limit
    )
    assert_quantized(y, scale, expected)
    y, scale = ops.npu_dequant_swiglu_quant(
        sums.int().npu(),
        weight_scale=weight_scale,
        activation_scale=x_scale,
        group_index=torch.tensor([3, 0, 4]).npu(),
        activate_left=True,
        quant_mode=1,
        swiglu_mode=int(limit > 0),
        clamp_limit=limit,
    )
    assert_quantized(y, scale, expected)
    with pytest.raises(NotImplementedError, match="bias"):
        ops.grouped_matmul_swiglu_quant_weight_nz(x, weight, weight_scale, x_scale, ends, bias=x)


def test_tokens_of_other_ranks_are_masked():
    ids = torch.tensor([3, 10, 13, 14, 20, 21, 22]).npu()
    rows, missing = ops.get_masked_input_and_mask(ids, 10, 14, 2, 20, 22)
    assert rows.tolist() == [0, 0, 3, 0, 6, 7, 0]
    assert missing.tolist() == [True, False, False, True, False, False, True]


def test_each_sequence_gets_its_adapter():
    x, down, up = torch.randn(6, 16), torch.randn(3, 1, 4, 16), torch.randn(3, 1, 8, 4)
    expected = torch.ones(6, 12)
    for row, adapter in [(0, 2), (1, 2), (3, 0), (4, 0)]:
        expected[row, 4:] += 0.5 * up[adapter, 0] @ down[adapter, 0] @ x[row]

    by_row = [torch.tensor([2, 2, -1, 0, 0, -1]).npu()]
    by_sequence = [torch.tensor([2, -1, 0]).npu(), torch.tensor([2, 1, 2]).npu()]
    for shrink, expand, adapters in [
        (ops.bgmv_shrink, ops.bgmv_expand, by_row),
        (ops.sgmv_shrink, ops.sgmv_expand, by_sequence),
    ]:
        narrow, y = torch.zeros(6, 4).npu(), torch.ones(6, 12).npu()
        shrink(x.npu(), down.npu(), *adapters, narrow, 0.5)
        expand(narrow, up.npu(), *adapters, y, 4, 8)
        assert_close(y.cpu(), expected)


def test_printing_happens_at_each_replay(capsys):
    x = torch.zeros(1, device="npu")
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        ops.device_print("x is")
        ops.device_print_tensor(x.add_(1))
    graph.replay()
    graph.replay()
    assert capsys.readouterr().out == "x is\ntensor([1.])\nx is\ntensor([2.])\n"
