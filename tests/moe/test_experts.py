"""anynpu.ops.moe_experts, and the compiler's use of it for layers written as for Ascend."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_npu
from anynpu.ops import moe_experts

DTYPES = torch.float32, torch.bfloat16, torch.float16


def plain_layer(x, ids, probs, gate_up, down):
    y = torch.zeros_like(x)
    for expert in range(len(down)):
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        gate, up = (x[tokens] @ gate_up[expert]).chunk(2, -1)
        rows = (F.silu(gate) * up) @ down[expert]
        y = y.index_add(0, tokens, (rows * probs[tokens, choices, None]).to(x.dtype))
    return y


def make(tokens=40, hidden=32, width=16, experts=4, topk=2, dtype=torch.bfloat16):
    return [
        torch.randn(tokens, hidden).to(dtype),
        torch.randint(experts, (tokens, topk)),
        torch.rand(tokens, topk).to(dtype),
        (torch.randn(experts, hidden, 2 * width) / hidden**0.5).to(dtype),
        (torch.randn(experts, width, hidden) / width**0.5).to(dtype),
    ]


def both_passes(layer, inputs, to):
    """The result and the four gradients, as float64 on the CPU."""
    moved = [t.detach().to(to).requires_grad_() if t.is_floating_point() else t for t in inputs]
    moved[1] = moved[1].to(moved[0].device)
    y = layer(*moved)
    grad = torch.linspace(-9, 9, y.numel()).sin().view(y.shape).to(inputs[0].dtype)
    leaves = [t for t in moved if t.requires_grad]
    return [t.detach().cpu().double() for t in (y, *torch.autograd.grad(y, leaves, grad.to(y)))]


def errors(actual, exact):
    return [(a - e).norm() / e.norm().clamp_min(1e-30) for a, e in zip(actual, exact, strict=True)]


@settings(max_examples=30)
@given(
    tokens=st.sampled_from([0, 1, 7, 100, 333]),
    hidden=st.sampled_from([5, 24, 136, 264]),
    width=st.sampled_from([3, 8, 72, 200]),
    experts=st.sampled_from([1, 3, 40]),
    topk=st.integers(1, 4),
    dtype=st.sampled_from(DTYPES),
    routing=st.sampled_from(["random", "one for all", "few"]),
    transposed=st.booleans(),
)
def test_any_routing(tokens, hidden, width, experts, topk, dtype, routing, transposed):
    torch.manual_seed(tokens + hidden)
    inputs = make(tokens, hidden, width, experts, topk, dtype)
    if routing != "random":
        inputs[1] = inputs[1] // 7 * 7 if routing == "few" else inputs[1].fill_(experts - 1)
    if transposed:
        inputs[3:] = [weight.mT.contiguous().mT for weight in inputs[3:]]
    exact = both_passes(plain_layer, inputs, torch.float64)
    scale = 4e-6 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
    for actual, expected in zip(both_passes(moe_experts, inputs, "npu"), exact, strict=True):
        assert (actual - expected).norm() <= scale * (expected.norm() + 1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_errors_are_within_twice_those_of_pytorch(dtype):
    inputs = make(600, 128, 64, 4, 2, dtype)
    exact = both_passes(plain_layer, inputs, torch.float64)
    ours = both_passes(moe_experts, inputs, "npu")
    theirs = errors(both_passes(plain_layer, inputs, "cpu"), exact)
    assert all(a <= 2 * b for a, b in zip(errors(ours, exact), theirs, strict=True))
    assert all(map(torch.equal, ours, both_passes(moe_experts, inputs, "npu")))


def test_keeps_only_the_first_product():
    x, ids, probs, gate_up, down = inputs = [t.npu() for t in make()]
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        moe_experts(x.requires_grad_(), ids, probs, gate_up.requires_grad_(), down)
    given = {t.data_ptr() for t in inputs}
    assert [t.shape for t in kept if t.data_ptr() not in given] == [(ids.numel(), gate_up.shape[2])]


@pytest.mark.parametrize("trained", [0, 2, 3, 4])
def test_one_input_is_trained(trained):
    inputs = make(dtype=torch.float16)
    exact = both_passes(plain_layer, inputs, torch.float64)

    def layer(*moved):
        rest = sum(t.sum() * 0 for t in moved if t.requires_grad)
        return moe_experts(*(t if i == trained else t.detach() for i, t in enumerate(moved))) + rest

    assert errors(both_passes(layer, inputs, "npu"), exact)[max(trained, 1)] < 0.005


@pytest.mark.parametrize("stray", [-1, 4, 2**40])
def test_an_id_out_of_range_raises(stray):
    inputs = make()
    inputs[1][3, 1] = stray
    with pytest.raises(RuntimeError, match=f"expert_ids must be from 0 to below 4, got {stray}"):
        moe_experts(*(t.npu() for t in inputs)).cpu()


def test_replay_with_new_routing():
    inputs = make(300)
    static = [t.npu() for t in inputs]
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        y = moe_experts(*static)
    for ids in torch.randint(4, (300, 2)), torch.full((300, 2), 2):
        static[1].copy_(ids)
        graph.replay()
        assert torch.equal(y, moe_experts(*static))


@pytest.mark.large
def test_more_than_2_to_the_31_elements():
    tokens, hidden, topk = 2**16 + 8, 4096, 8
    x, ids, probs, gate_up, down = make(8, hidden, 8, 8, topk)
    exact = both_passes(plain_layer, [x, ids, probs, gate_up, down], torch.float64)[0]
    x, ids, probs = (t.npu().repeat(tokens // 8, 1) for t in (x, ids, probs))
    y = moe_experts(x, ids, probs, gate_up.npu(), down.npu()).view(-1, 8, hidden)
    assert torch.equal(y[0], y[-1])
    assert errors([y[-1].cpu().double()], [exact])[0] < 0.02


def grouped(x, weight, sizes, group_type=0):
    return torch_npu.npu_grouped_matmul(
        [x], [weight], group_list=sizes, split_item=2, group_type=group_type, group_list_type=1
    )[0]


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, sizes):
        context.save_for_backward(x, weight)
        context.sizes = sizes
        return grouped(x, weight, sizes)

    @staticmethod
    def backward(context, grad):
        x, weight = context.saved_tensors
        x_grad = grouped(grad, torch.transpose(weight, 1, 2), context.sizes)
        return x_grad, grouped(x.T, grad, context.sizes, 2), None


class Halved(Linear):
    @staticmethod
    def backward(context, grad):
        x, weight = context.saved_tensors
        weight_grad = grouped(x.T, grad, context.sizes, 2)
        return grouped(grad, weight.mT, context.sizes), weight_grad / 2, None


def ascend_layer(x, ids, probs, gate_up, down, product=Linear.apply, change=""):
    x = x.clone()
    if change == "weight is a changed copy":
        down = down.mT.contiguous().mT.contiguous()
        down.mul_(2)
    if change == "weight is a view without gradient":
        kept = down.mT.contiguous()
        with torch.no_grad():
            frozen = kept.mT
        down, probs = frozen, probs + 0 * down.sum()
    rows, places = torch_npu.npu_moe_token_permute(x, ids)
    sizes = (ids.view(-1, 1) == torch.arange(len(down), device=x.device)).sum(0)
    if change == "input is overwritten":
        x.mul_(2)
    if change == "last expert is skipped":
        sizes = sizes * (torch.arange(len(down), device=x.device) < len(down) - 1)
    hidden = product(rows, gate_up, sizes)
    activation = torch_npu.npu_swiglu(hidden * 2 if change == "scaled" else hidden, dim=-1)
    rows = product(activation, down, sizes.flip(0) if change == "other groups" else sizes)
    y = torch_npu.npu_moe_token_unpermute(rows, places, probs=probs)
    return y + hidden.mean() if change == "hidden is used" else y


@pytest.fixture
def fused_layers(caplog):
    def count(run):
        torch.compiler.reset()
        with caplog.at_level("INFO", "anynpu"):
            return run(), sum(one.name == "anynpu" for one in caplog.records)

    return count


def compile_passes(layer):
    """As far as the pass that fuses, since generating code is slow."""
    from torch_npu._compile import expert_layers

    def backend(gm, inputs):
        expert_layers.fuse(gm)
        return torch._dynamo.lookup_backend("aot_eager")(gm, inputs)

    return torch.compile(layer, backend=backend, fullgraph=True)


def test_the_compiler_fuses_both_passes(fused_layers):
    inputs = make(dtype=torch.float16)
    compiled = torch.compile(ascend_layer, fullgraph=True)
    actual, count = fused_layers(lambda: both_passes(compiled, inputs, "npu"))
    assert count == 1
    assert all(map(torch.equal, actual, both_passes(moe_experts, inputs, "npu")))


@pytest.mark.parametrize(
    ("options", "fuses"),
    [
        ({"change": "last expert is skipped"}, True),
        ({"change": "weight is a changed copy"}, True),
        ({"change": "weight is a view without gradient"}, False),
        ({"change": "input is overwritten"}, False),
        ({"change": "scaled"}, False),
        ({"change": "other groups"}, False),
        ({"change": "hidden is used"}, False),
        ({"product": Halved.apply}, False),
    ],
)
def test_near_misses_keep_their_values(options, fuses, fused_layers):
    def layer(*inputs):
        return ascend_layer(*inputs, **options)

    inputs = make(dtype=torch.float32)
    actual, count = fused_layers(lambda: both_passes(compile_passes(layer), inputs, "npu"))
    assert count == fuses
    assert max(errors(actual, both_passes(layer, inputs, "npu"))) < 1e-5


def test_bare_products_are_fused_only_without_gradients(fused_layers):
    inputs = [t.npu() for t in make()]
    compiled = compile_passes(lambda *given: ascend_layer(*given, product=grouped))
    y, count = fused_layers(lambda: compiled(*inputs))
    assert count == 1
    assert torch.equal(y, moe_experts(*inputs))
    inputs[3].requires_grad_()
    with pytest.raises(RuntimeError, match="npu_grouped_matmul"):
        fused_layers(lambda: compiled(*inputs).sum().backward())
