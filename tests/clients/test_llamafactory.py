import pytest
import torch
from llamafactory.v1.plugins.model_plugins.kernels.interface import apply_default_kernels
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.models.qwen3_moe import modeling_qwen3_moe as modeling

KERNELS = "npu_fused_moe,npu_fused_swiglu,npu_fused_rmsnorm,npu_fused_rope"
OPERATORS = [
    "grouped_matmul",
    "moe_token_permute",
    "moe_token_unpermute",
    "rms_norm",
    "rotary_mul",
    "swiglu",
]


def loss_and_gradients(model, tokens):
    model.zero_grad()
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    return loss.item(), {name: one.grad.cpu().float() for name, one in model.named_parameters()}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.15)])
def test_the_npu_kernels_give_the_unpatched_loss_and_gradients(dtype, tolerance, monkeypatch):
    config = Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        vocab_size=96,
        hidden_size=64,
        intermediate_size=96,
        moe_intermediate_size=32,
        num_hidden_layers=3,
        mlp_only_layers=[1],
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=8,
        num_experts_per_tok=2,
        norm_topk_prob=True,
        experts_implementation="eager",
    )
    model = Qwen3MoeForCausalLM(config).to("npu", dtype)
    tokens = torch.randint(96, (2, 24)).npu()
    expected_loss, expected = loss_and_gradients(model, tokens)

    # One of the kernels replaces this function for the whole process.
    monkeypatch.setattr(modeling, "apply_rotary_pos_emb", modeling.apply_rotary_pos_emb)
    apply_default_kernels(model, KERNELS)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss, gradients = loss_and_gradients(model, tokens)

    assert {f"npu::npu_{name}" for name in OPERATORS} <= {one.name for one in profile.events()}
    assert loss == pytest.approx(expected_loss, rel=tolerance / 10)
    for name, wanted in expected.items():
        assert (gradients[name] - wanted).norm() <= tolerance * wanted.norm(), name
