"""Results that differ on Ascend: strides, gelu, pooling indices, dropout masks and saturation."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import torch_npu
from support import held_back, run_python

aten = torch.ops.aten

# Each takes a [2, 4, 6, 8] tensor.
BY_ROWS = {
    "mul": lambda x: x * 2,
    "broadcast first": lambda x: x[0, 0].contiguous() + x,
    "promoting": lambda x: x.int() / 3,
    "compare": lambda x: x > 0.5,
    "exp": torch.exp,
    "abs": torch.abs,
    "relu": torch.relu,
    "logical_not": torch.logical_not,
    "where": lambda x: torch.where(x > 0.5, x, 0.0),
    "addcmul": lambda x: torch.addcmul(x, x, x),
    "nan_to_num": torch.nan_to_num,
    "ones_like": torch.ones_like,
    "complex": lambda x: torch.complex(x, x),
    "flip": lambda x: x.flip(1),
    "cat": lambda x: torch.cat([x, x]),
    "stack": lambda x: torch.stack([x, x]),
    "pad": lambda x: F.pad(x, [1, 1]),
    "index_put": lambda x: x.index_put((x.new_zeros(1, dtype=torch.long),), x.new_ones(())),
    "sort": lambda x: x.sort(1),
    "mse_loss": lambda x: F.mse_loss(x, x * x, reduction="none"),
    "foreach": lambda x: torch._foreach_mul([x, x], 2),
    "conv": lambda x: F.conv2d(x, x.new_ones(3, 4, 1, 1)),
    "batch_norm": lambda x: F.batch_norm(x, x.new_zeros(4), x.new_ones(4)),
    "max_pool": lambda x: F.max_pool2d(x, 2),
    "avg_pool": lambda x: F.avg_pool2d(x, 2),
    "upsample": lambda x: F.interpolate(x, scale_factor=2.0),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
}
KEEPING = [torch.clone, torch.empty_like, torch.zeros_like, torch.Tensor.half, torch.Tensor.exp_]


def laid_out(order, shape=(2, 4, 6, 8)):
    inverse = [order.index(axis) for axis in range(len(order))]
    return torch.rand(shape).permute(order).contiguous().permute(inverse)


def forms_of(results):
    return [(one.shape, one.dtype, one.is_contiguous()) for one in tree_leaves(results)]


@contextlib.contextmanager
def compatible():
    torch.npu.use_compatible_impl(True)
    try:
        yield
    finally:
        torch.npu.use_compatible_impl(False)


@pytest.mark.parametrize("order", [(0, 2, 3, 1), (0, 2, 1, 3), (3, 2, 1, 0)])
@pytest.mark.parametrize("name", BY_ROWS)
def test_results_are_contiguous(name, order):
    x, call = laid_out(order), BY_ROWS[name]
    real = call(x.npu())
    assert all(one.is_contiguous() for one in tree_leaves(real))
    assert_close(tree_leaves(real), tree_leaves(call(x)), check_device=False, rtol=2e-3, atol=2e-3)
    with FakeTensorMode() as mode:
        fake = call(torch.empty_strided(x.shape, x.stride(), device="npu"))
        assert forms_of(fake) == forms_of(real)
        assert not (mode.from_tensor(x) * 2).is_contiguous()


@given(st.permutations(range(4)), st.permutations(range(4)), st.sets(st.integers(0, 3)))
def test_any_two_layouts_give_rows_and_gradients(first, second, broadcast):
    a = laid_out(first, [1 if axis in broadcast else 3 for axis in range(4)]).requires_grad_()
    b = laid_out(second, [3] * 4).requires_grad_()
    expected, actual = (a * b).sin(), (a.npu() * b.npu()).sin()
    assert actual.is_contiguous()
    assert_close(actual.cpu(), expected)
    assert_close(*(torch.autograd.grad(y.sum(), (a, b)) for y in (actual, expected)))


def test_copies_and_written_tensors_keep_their_strides():
    x = torch.rand(3, 4).npu().t()
    assert {call(x).stride() for call in KEEPING} == {(1, 4)}
    assert torch.add(x, 1, out=torch.empty_like(x)).stride() == (1, 4)
    assert torch.add(x, 1, out=x.new_empty(0)).stride() == (3, 1)


def test_an_elementwise_result_needs_no_second_buffer():
    x = torch.rand(256, 256).npu().t()
    for call in (BY_ROWS["mul"], torch.abs):
        torch.npu.synchronize()
        torch.npu.reset_peak_memory_stats()
        call(x)
        assert torch.npu.max_memory_allocated() - torch.npu.memory_allocated() < 1.5 * x.nbytes


def test_queued_and_captured_results_are_contiguous():
    def step():
        return [BY_ROWS[name](x) for name in ("mul", "avg_pool", "cat")]

    x = laid_out((0, 2, 3, 1)).npu()
    expected = step()
    with held_back():
        queued = step()
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        captured = step()
    graph.replay()
    for results in queued, captured:
        assert_close(results, expected, check_stride=True)


def test_gelu_is_by_tanh_unless_compatible():
    def with_derivatives(x, **form):
        x = x.detach().requires_grad_()
        y = F.gelu(x, **form)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return [one.cpu() for one in (y, slope, *torch.autograd.grad(slope.sum(), x))]

    x = torch.linspace(-4, 4, 99)
    by_tanh = with_derivatives(x, approximate="tanh")
    assert_close(with_derivatives(x.npu()), by_tanh)
    assert_close(aten.gelu_(x.npu()).cpu(), by_tanh[0])
    with compatible():
        assert_close(with_derivatives(x.npu()), with_derivatives(x))
    with pytest.raises(RuntimeError, match="approximate"):
        F.gelu(x.npu(), approximate="other")

    exact = torch_npu.npu_gelu(x.requires_grad_().npu())
    assert_close([exact.cpu(), *torch.autograd.grad(exact.sum(), x)], with_derivatives(x)[:2])


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize(("window", "stride"), [((1, 1), 2), ((2, 1), 1), ((3, 3), 2)])
def test_pooling_indices_are_a_mask(batch, window, stride):
    x = torch.randn(*batch, 3, 9, 11, requires_grad=True)
    expected = F.max_pool2d(x, window, stride)
    y, mask = F.max_pool2d(x.npu(), window, stride, return_indices=True)
    width = 32 * (-(-y.shape[-2] * y.shape[-1] // 16) + 1)
    assert (mask.shape, mask.dtype) == ((*batch, 3, window[0] * window[1], width), torch.int8)
    with FakeTensorMode():
        fake = F.max_pool2d(torch.empty(x.shape, device="npu"), window, stride, return_indices=True)
    assert forms_of(fake) == forms_of((y, mask))

    grad = torch.randn_like(expected)
    (wanted,) = torch.autograd.grad(expected, x, grad)
    assert_close(torch.autograd.grad(y, x, grad.npu())[0], wanted)
    settings = window, stride, 0, 1, False
    backward = aten.max_pool2d_with_indices_backward
    assert_close(backward(grad.npu(), x.npu(), *settings, mask).cpu(), wanted)
    with pytest.raises(RuntimeError, match="not the forward pass's mask"):
        backward(grad.npu(), x.npu(), *settings, mask[..., 1:])


@pytest.mark.parametrize(
    ("pool", "unpool", "rank"),
    [
        (F.max_pool1d, F.max_unpool1d, 3),
        (F.max_pool2d, F.max_unpool2d, 4),
        (F.max_pool3d, F.max_unpool3d, 5),
        (F.adaptive_max_pool3d, F.max_unpool3d, 5),
    ],
)
def test_compatible_pooling_indices_are_int32(pool, unpool, rank):
    x = torch.randn([4] * rank)
    expected = pool(x, 2, return_indices=True)
    with compatible():
        y, indices = pool(x.npu(), 2, return_indices=True)
    assert_close(indices.cpu(), expected[1].int())
    assert_close(unpool(y, indices, 2).cpu(), unpool(*expected, 2))


def test_pooling_writes_int32_indices_to_out():
    x = torch.randn(2, 4, 4, 4)
    out = {"out": torch.empty(0).npu(), "indices": torch.empty(0, dtype=torch.int32).npu()}
    aten.max_pool3d_with_indices.out(x.npu(), 2, **out)
    assert_close(out["indices"].cpu(), F.max_pool3d(x, 2, return_indices=True)[1].int())


@given(st.integers(1, 300))
def test_the_dropout_mask_has_a_bit_for_each_element(count):
    x = torch.ones(count, device="npu", requires_grad=True)
    y, mask = torch.native_dropout(x, 0.5, True)
    assert (mask.shape, mask.dtype) == ((16 * -(-count // 128),), torch.uint8)
    bits = [byte >> place & 1 for byte in mask.tolist() for place in range(8)]
    assert [2.0 * bit for bit in bits[:count]] == y.tolist()
    assert_close(torch.autograd.grad(y.sum(), x, create_graph=True)[0], y)
    assert_close(aten.native_dropout_backward(x, mask, 2.0), y)


@pytest.mark.parametrize(("p", "train"), [(0, True), (1, True), (0.5, False), (0.5, None)])
def test_fake_dropout_masks_are_like_real_ones(p, train):
    real = torch.native_dropout(torch.ones(3, 5, device="npu").t(), p, train)
    assert real[1].dtype == (torch.uint8 if train is None else torch.bool)
    with FakeTensorMode():
        fake = torch.native_dropout(torch.ones(3, 5, device="npu").t(), p, train)
    assert forms_of(fake) == forms_of(real)


def test_dropout_and_pooling_work_under_function_transforms():
    x = torch.ones(3, 1, 8, 8, device="npu")
    dropped = torch.func.grad_and_value(lambda x: F.dropout(x, 0.5).sum())
    grads, sums = torch.vmap(dropped, randomness="different")(x)
    assert_close(grads.sum((1, 2, 3)), sums)
    pooled = torch.func.grad(lambda x: F.max_pool2d(x, 2).sum())
    assert torch.vmap(pooled)(x).sum().item() == 3 * 16


def test_a_short_dropout_mask_is_refused():
    with pytest.raises(RuntimeError, match="a bit for each of 9 elements, got 1"):
        aten.native_dropout_backward(torch.ones(9).npu(), torch.ones(1).byte().npu(), 2.0)


def test_documented_limits_warn():
    x = torch.ones(1, 1, 1, 3, 3, device="npu")
    with pytest.warns(UserWarning, match="matmul takes at most 6 dimensions, got 7"):
        assert (x[None, None] @ x).sum().item() == 27
    with (
        pytest.warns(UserWarning, match="at most 4"),
        pytest.raises(RuntimeError, match="max-rank"),
    ):
        torch.kron(x, x)
    with pytest.warns(UserWarning, match="dilation should be 1"):
        assert F.max_pool2d(x[0], 2, dilation=2).item() == 1


def test_sparse_tensors_lack_products():
    dense = torch.eye(3).npu()
    sparse = dense.to_sparse()
    assert_close((sparse + sparse * 2).coalesce().to_dense(), dense * 3)
    for call in torch.mm, torch.sparse.mm, lambda a, _: torch.sparse.softmax(a, 0):
        with pytest.raises(RuntimeError, match=r"not currently supported.*sparse-operator"):
            call(sparse, dense)


SATURATING = """
    def half(*values):
        return torch.tensor(values, dtype=torch.float16).npu()

    assert not torch.npu.utils.is_support_inf_nan()
    assert (half(1, 2) * 2).masked_fill(half(1, 0) > 0, -torch.inf).tolist() == [-torch.inf, 4]
    x = torch.rand(1, 2, 4, 8).npu()
    torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
    assert not torch.npu.get_npu_overflow_flag()

    assert half(12, 0).exp().tolist() == [65504, 1]
    assert torch.npu.get_npu_overflow_flag()
    assert [torch.npu.utils.npu_check_overflow(0.0) for _ in "12"] == [True, False]
    assert half(-1, 4).sqrt().tolist() == [0, 2]
    assert (half(300, 300)[None] @ half(-300, 1)[:, None]).item() == -65504
    assert torch.tensor([1e6]).npu().half().item() == 65504
    assert torch.tensor([1e38]).npu().mul(10).item() == torch.finfo().max
    assert torch_npu.npu_swiglu(half(300, 300)[None]).item() == 65504
    whole = half(6e4, 6e4, 6e4)
    whole[::2] += 6e4
    assert whole.tolist() == [65504, 60000, 65504]

    torch.npu.clear_npu_overflow_flag()
    weight = torch.nn.Parameter(torch.ones(2).npu())
    optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.npu.amp.GradScaler(2.0**16)
    for expected in [1, 1], [0, 0]:
        optimizer.zero_grad()
        scaler.scale(weight.half().float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert weight.tolist() == expected
"""


@pytest.mark.parametrize("setting", [{"ANYNPU_CHIP": "310P"}, {"INF_NAN_MODE_FORCE_DISABLE": 1}])
def test_older_chips_saturate(setting):
    assert "Gradient overflow" in run_python(SATURATING, **setting).stdout


def test_graphs_and_compiled_code_saturate():
    code = """
        x = torch.full((1, 1, 2, 2), 300.0).half().npu()
        def step(x):
            return torch.nn.functional.max_pool2d(x * x, 2)
        graph = torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            captured = step(x)
        graph.replay()
        print(captured.item(), torch.npu.get_npu_overflow_flag(), torch.compile(step)(x).item())
    """
    assert run_python(code, ANYNPU_CHIP="310P").stdout.split() == ["65504.0", "True", "65504.0"]


def test_waivers_give_pytorchs_results():
    code = """
        from torch.nn.functional import gelu, max_pool2d
        x = torch.randn(2, 4, 4).mT
        for call in gelu, lambda x: max_pool2d(x, 2, return_indices=True), lambda x: x / 0:
            torch.testing.assert_close(call(x.npu()), call(x), check_device=False)
        print((x.npu() * 2).is_contiguous(), torch.native_dropout(x.npu(), 0.5, True)[1].dtype)
    """
    rules = "contiguous-results,gelu-tanh,pooling-indices,dropout-mask,saturation"
    done = run_python(code, ANYNPU_WAIVE=rules, ANYNPU_CHIP="310P")
    assert done.stdout.split() == ["False", "torch.bool"]
