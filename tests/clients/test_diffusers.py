import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.attention_processor import AttnProcessorNPU
from diffusers.models.normalization import RMSNorm
from diffusers.utils import is_torch_npu_available

HEADS, SIZE = 4, 16


def plain_block(weights, x):
    def norm(name, x):
        return F.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], 1e-6)

    def linear(name, x):
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    query, key, value = (
        linear(f"attn1.to_{name}", norm("norm1", x)).unflatten(-1, (HEADS, SIZE)).transpose(1, 2)
        for name in "qkv"
    )
    attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
    x = x + linear("attn1.to_out.0", attended)
    hidden, gate = linear("ff.net.0.proj", norm("norm3", x)).chunk(2, -1)
    return x + linear("ff.net.2", hidden * F.gelu(gate, approximate="tanh"))


def test_a_block_with_geglu_and_rms_norm_equals_plain_pytorch():
    assert is_torch_npu_available()
    block = BasicTransformerBlock(HEADS * SIZE, HEADS, SIZE, activation_fn="geglu")
    block.norm1, block.norm3 = RMSNorm(HEADS * SIZE, 1e-6), RMSNorm(HEADS * SIZE, 1e-6)
    block.attn1.set_processor(AttnProcessorNPU())
    block.to("npu", torch.float16)
    weights = {name: x.cpu().double().requires_grad_() for name, x in block.state_dict().items()}
    x, grad = torch.randn(2, 2, 10, HEADS * SIZE).half()

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out = block(x.npu())
    called = {event.name for event in profile.events()}
    assert {"npu::npu_fusion_attention", "npu::npu_geglu", "npu::npu_rms_norm"} <= called

    expected = plain_block(weights, x.double())
    out.backward(grad.npu())
    expected.backward(grad.double())
    torch.testing.assert_close(
        [out.cpu().double(), *(weight.grad.cpu().double() for weight in block.parameters())],
        [expected, *(weights[name].grad for name, _ in block.named_parameters())],
        rtol=0.01,
        atol=0.01,
    )


@pytest.mark.parametrize("shape", [(2, 12), (2, 1, 1, 12)])
def test_the_npu_backend_honours_a_padding_mask(shape):
    operands = [torch.randn(2, tokens, HEADS, SIZE) for tokens in (7, 12, 12)]
    visible = torch.arange(12) < torch.tensor([[12], [5]])
    out = dispatch_attention_fn(
        *(x.npu() for x in operands), visible.view(shape).npu(), backend="_native_npu"
    )
    expected = F.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in operands), visible.view(2, 1, 1, 12)
    )
    torch.testing.assert_close(out.cpu(), expected.transpose(1, 2))
