"""Calls that Ascend takes, and for which PyTorch has no kernel on one of the engines."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from anynpu._record import script
from support import ENGINE
from torch_npu import _C

HALVES = [torch.float16, torch.bfloat16]
PRODUCTS = {
    torch.mm: [(3, 64), (64, 5)],
    torch.bmm: [(2, 3, 64), (2, 64, 5)],
    torch.addmm: [(3, 5), (3, 64), (64, 5)],
    torch.baddbmm: [(2, 3, 5), (2, 3, 64), (2, 64, 5)],
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("product", PRODUCTS)
def test_products_keep_their_float32_sums(product, dtype):
    inputs = [torch.randn(shape).to(dtype) for shape in PRODUCTS[product]]
    expected = product(*(one.double() for one in inputs)).float()
    on_npu = [one.npu() for one in inputs]
    out = torch.empty_like(expected, device="npu")
    assert product(*on_npu, out_dtype=torch.float32, out=out) is out
    for result in out, product(*on_npu, out_dtype=torch.float32):
        assert_close(result.cpu(), expected, rtol=1e-4, atol=1e-4)
    assert product(*on_npu, out_dtype=dtype).dtype == dtype


def test_products_refuse_a_narrower_out_dtype():
    x = torch.ones(2, 2, device="npu")
    with pytest.raises(RuntimeError, match="out_dtype must be the same as input dtype"):
        torch.mm(x, x, out_dtype=torch.float16)


def with_gradient(call, x, *rest):
    x = x.detach().requires_grad_()
    y = call(x, *rest)
    return y.cpu(), torch.autograd.grad(y.float().square().sum(), x)[0].cpu()


@pytest.mark.parametrize(
    ("loss", "shape", "target_shape"),
    [
        (F.nll_loss, (3, 4), (3,)),
        (F.cross_entropy, (2, 4, 3), (2, 3)),
        (functools.partial(F.cross_entropy, label_smoothing=0.1), (3, 4), (3,)),
        (F.multilabel_margin_loss, (3, 4), (3, 4)),
    ],
)
def test_losses_take_int32_targets(loss, shape, target_shape):
    x, target = torch.randn(shape), torch.randint(4, target_shape)
    inputs = x.npu(), target.int().npu()
    assert_close(with_gradient(loss, *inputs), with_gradient(loss, x, target))
    with FakeTensorMode() as mode:
        x, target = map(mode.from_tensor, inputs)
        assert with_gradient(loss, x, target)[1].shape == shape


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("softmax", [torch._softmax, torch._log_softmax])
def test_softmax_widens_to_float32(softmax, dtype):
    x = torch.randn(3, 5).to(dtype)
    expected = with_gradient(lambda x: softmax(x.float(), 1, False), x)
    assert_close(with_gradient(softmax, x.npu(), 1, True), expected)


@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:.*generates no code")
@pytest.mark.parametrize("compiled", [False, True])
def test_flex_attention(compiled):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def causal(x):
        return attend(x, x, x, lambda score, *_: score * 2, mask)

    attend = torch.compile(flex_attention) if compiled else flex_attention
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 128, 128, device="npu")
    x = torch.randn(1, 128, 2, 16).transpose(1, 2)
    expected = with_gradient(
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.5), x
    )
    assert_close(with_gradient(causal, x.npu()), expected, rtol=2e-3, atol=2e-3)
    if not compiled:
        with torch.autocast("npu"):
            assert causal(x.npu()).dtype == torch.float16


# Faults of the probe's arguments: Ascend, too, refuses an integer division in addcdiv.
UNDEFINED = {
    ("addcdiv", "int64"),
    ("hardtanh", "uint8"),
    ("convolution", "complex64"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", script.DTYPES[:12])
def test_every_dtype_that_ascend_takes_has_a_kernel(dtype):
    errors = {}
    for name, call in script.probes().items():
        limits = _C._operator_limits(name.partition(".")[0], name, "A2")
        if dtype in limits["arguments"][""]["supported"] and (name, dtype) not in UNDEFINED:
            errors[name] = script.run(call, dtype, "npu")
    assert len(errors) > 30
    assert {name: error[:100] for name, error in errors.items() if error} == {}


@pytest.mark.filterwarnings("ignore:.*support list")
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_uint8_images_resize_on_both_engines(mode):
    image = torch.randint(100, 140, (1, 3, 4, 4), dtype=torch.uint8)
    resize = functools.partial(F.interpolate, scale_factor=2.0, mode=mode)
    assert_close(resize(image.npu()).cpu(), resize(image), rtol=0, atol=2)


WIDENED = {
    "cdist": lambda x: torch.cdist(x[0, :3], x[1], p=1),
    "pdist": lambda x: F.pdist(x[0]),
    "avg_pool3d": lambda x: F.avg_pool3d(x[None], 2),
    "margin": lambda x: F.multilabel_margin_loss(x[0], torch.full_like(x[0], 1, dtype=torch.long)),
    "rrelu": lambda x: F.rrelu(x * 1, 0.25, 0.25, training=True, inplace=True),
    "trace": lambda x: x[0].trace(),
    "cdist, p=inf": lambda x: torch.cdist(x[0, :3], x[1], p=math.inf),
    "pdist, p=inf": lambda x: F.pdist(x[0], p=math.inf),
    "antialias": lambda x: F.interpolate(x[None], (8, 8), mode="bilinear", antialias=True),
    "nnpack": lambda x: (
        torch._nnpack_spatial_convolution(x[None], x[None, :, :2, :2], None, 0)
        if x.is_npu
        else F.conv2d(x[None], x[None, :, :2, :2])
    ),
    "bmm": lambda x: x @ x.mT,
    "addmm": lambda x: torch.addmm(x[0, 0], x[0], x[1].t()),
    "conv": lambda x: F.conv2d(x[None], x[None, :, :2, :2]),
}


@pytest.mark.filterwarnings("ignore:.*support list", "ignore:.*fall back")
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", WIDENED)
def test_16_bit_calls_match_float32(name, dtype):
    x = (torch.randn(2, 32, 32) / 8).to(dtype)
    results = with_gradient(WIDENED[name], x.npu())
    for actual, expected in zip(results, with_gradient(WIDENED[name], x.float()), strict=True):
        assert actual.dtype == dtype
        assert_close(actual.float(), expected, rtol=0, atol=expected.abs().max().item() / 20)


def test_a_widened_product_still_refuses_mixed_dtypes():
    x = torch.ones(64, 64, device="npu")
    with pytest.raises(RuntimeError, match="same dtype"):
        x.half() @ x


def test_integer_and_bool_calls():
    large = torch.tensor([[2**53 + 1, 1], [2, 3]])
    assert_close(
        torch.addmv(large[1].npu(), large.npu(), large[1].npu(), alpha=2).cpu(),
        torch.addmv(large[1], large, large[1], alpha=2),
    )
    assert torch.dot(*torch.full((2, 3), 100, dtype=torch.int8).npu()).item() == 30000 % 256
    assert torch.tensor([True, False]).npu().abs().tolist() == [True, False]
    index = torch.tensor([1, 0], dtype=torch.int32).npu()
    assert_close(F.one_hot(index, 2).cpu(), 1 - torch.eye(2, dtype=torch.int32))
    assert torch.zeros(2).npu().put(index, torch.arange(2.0).npu()).tolist() == [1, 0]
    assert set(index.new_empty(99).uniform_(3, 5).tolist()) == {3, 4}


@pytest.mark.filterwarnings("ignore:.*fall back")
def test_a_librarys_cpu_operator_gets_float32_under_autocast(request):
    def suppress(boxes):
        assert boxes.dtype == torch.float32
        return boxes.sum(1).argsort(), boxes * 2

    library = torch.library.Library("anynpu_vision", "DEF")
    request.addfinalizer(library._destroy)  # Collecting it would leave a name that breaks Inductor.
    library.define("nms(Tensor boxes) -> (Tensor, Tensor)")
    for key in "CPU", "AutocastCPU":
        library.impl("nms", suppress, key)
    with torch.autocast("npu"):
        kept, doubled = torch.ops.anynpu_vision.nms(torch.tensor([[2], [1]]).half().npu())
    assert kept.tolist() == [1, 0]
    assert_close(doubled.cpu(), torch.tensor([[4], [2]]).half())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.int32])
def test_add_relu(dtype):
    x, y = (torch.randn(2, 5) * 4).to(dtype)
    out = torch.empty(0, dtype=dtype, device="npu")
    torch._add_relu(x.npu(), y.npu(), alpha=2, out=out)
    for add_relu in torch._add_relu, torch._add_relu_, lambda *_, alpha: out:
        assert_close(add_relu(x.npu(), y.npu(), alpha=2).cpu(), (x + 2 * y).relu())


def test_kernels_that_only_accelerators_have():
    x, weight, bias = torch.randn(2, 2, 4, 4), torch.randn(4, 1, 3, 3), torch.randn(4)
    arguments = x.npu(), weight.npu(), [3, 3], bias.npu(), [1, 1], [1, 1], [1, 1]
    depthwise, out = torch.ops.aten._conv_depthwise2d, torch.empty(0, device="npu")
    for result in depthwise(*arguments), depthwise.out(*arguments, out=out):
        assert_close(result.cpu(), F.conv2d(x, weight, bias, padding=1, groups=2))

    mask = (x > 0).byte()
    assert_close(torch._masked_scale(x.npu(), mask.npu(), 2.0).cpu(), x.relu() * 2)

    mean, invstd = torch.ones(2, device="npu"), torch.full((2,), 0.5, device="npu")
    out = torch.empty_like(x, device="npu")
    torch.batch_norm_elemt(x.npu(), None, None, mean, invstd, 1e-5, out=out)
    assert_close(out.cpu(), (x - 1) / 2)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_recurrent_layers_take_mixed_dtypes(kind):
    def run(x):
        state = x.new_zeros(1, 2, 3)
        call, state = (torch.lstm, [state] * 2) if kind is torch.nn.LSTM else (torch.gru, state)
        on_device = [weight.to(x.device) for weight in weights]
        return call(x, state, on_device, True, 1, 0.0, True, False, False)[0]

    weights, x = list(kind(4, 3).parameters()), torch.randn(5, 2, 4).half()
    expected = [one.half() for one in with_gradient(run, x.float())]
    assert_close(with_gradient(run, x.npu()), expected, rtol=0, atol=2e-3)


ROUNDED_ONCE = {
    "bce": lambda x: F.binary_cross_entropy_with_logits(-8 * x, x / 2, reduction="none"),
    "soft_margin": lambda x: F.soft_margin_loss(-4 * x, x, reduction="none"),
}
# CUDA's kernels are left as they are.
ROUNDED_ONCE_ON_HOST = {
    "grid_sample": lambda x: F.grid_sample(x[None], x.view(1, 16, -1, 2) / 2, align_corners=True),
    "nll": lambda x: F.nll_loss(x.view(-1, 1), x.new_zeros(x.numel(), dtype=torch.long)),
    "prod": lambda x: (x / 2).prod(1, dtype=x.dtype),
    "linear": lambda x: F.interpolate(x, 23, mode="linear"),
    "trilinear": lambda x: F.interpolate(x[None, None], (3, 5, 7), mode="trilinear"),
    "transposed": lambda x: torch._C._nn.slow_conv_transpose2d(x[None], x[:, None], [16, 16]),
}


@pytest.mark.filterwarnings("ignore:.*support list")
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ROUNDED_ONCE | ROUNDED_ONCE_ON_HOST)
def test_16_bit_calls_round_once(name, dtype):
    if name not in ROUNDED_ONCE and ENGINE != "host":
        pytest.skip("The engine's own kernel runs")
    call = (ROUNDED_ONCE | ROUNDED_ONCE_ON_HOST)[name]
    x = (torch.rand(2, 16, 16) + 1).to(dtype).npu()
    assert_close(call(x), call(x.float()).to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize("parameters", [torch.float32, torch.bfloat16])
def test_layer_norm_sums_gradients_in_float32(parameters):
    def gradients(x, dtype):
        norm = torch.nn.LayerNorm(4, device=x.device, dtype=dtype)
        y = norm(x.requires_grad_())
        assert y.dtype == x.dtype
        return [one.float().cpu() for one in torch.autograd.grad(y.sum(), [*norm.parameters()])]

    x = (torch.rand(4096, 4) + torch.arange(4)).bfloat16()
    expected = gradients(x.float(), torch.float32)
    assert_close(gradients(x.npu(), parameters), expected, rtol=0.02, atol=0)


@pytest.mark.filterwarnings("ignore:.*fall back")
def test_float16_inverse():
    x = (torch.eye(3) * 2 + torch.rand(3, 3)).half()
    assert_close(x.npu().inverse().cpu(), x.float().inverse().half())


def test_ldexp_takes_integer_exponents():
    x, exponents = torch.randn(3, 2).t(), torch.tensor([-2, 0, 3])
    assert_close(
        with_gradient(torch.ldexp, x.npu(), exponents.npu()),
        with_gradient(torch.ldexp, x, exponents),
    )
    assert_close(x.npu().ldexp_(exponents.npu()).cpu(), x * 2.0**exponents)


def test_renorm_by_the_count_of_nonzeros():
    x = torch.tensor([[3.0, 6, 9], [0, 5, 0], [0, 0, 0]], device="npu")
    out = torch.renorm(x, 0, 0, 2, out=torch.empty(0, device="npu"))
    for result in out, x.renorm(0, -2, 2), x.renorm_(0, 0, 2), x:
        assert_close(result.cpu(), torch.tensor([[2.0, 4, 6], [0, 5, 0], [0, 0, 0]]))


def test_a_cpu_tensor_is_assigned_through_npu_indices():
    x = torch.zeros(3)
    x[torch.tensor([2, 0], device="npu")] = torch.tensor([1.0, 2.0])
    assert x.tolist() == [2, 0, 1]


def test_batch_norm_returns_its_running_statistics():
    x, mean, variance = torch.ones(1, 2), torch.tensor([1.0, 2]), torch.tensor([3.0, 15])
    _, *saved = torch.native_batch_norm(
        x.npu(), None, None, mean.npu(), variance.npu(), False, 0.1, 1.0
    )
    assert_close([one.cpu() for one in saved], [mean, torch.tensor([0.5, 0.25])])


def test_lstm_cell_takes_mixed_dtypes():
    cell, x = torch.nn.LSTMCell(4, 3), torch.randn(2, 4).half()
    expected = cell(x.float())[0].half()
    assert_close(cell.npu()(x.npu())[0].cpu(), expected)


@pytest.mark.filterwarnings("ignore:.*support list")
def test_repeat_interleave_sums_its_gradient_in_float32():
    x = torch.ones(2, dtype=torch.bfloat16, device="npu", requires_grad=True)
    x.repeat_interleave(torch.tensor([1024, 3], device="npu")).sum().backward()
    assert x.grad.tolist() == [1024, 3]


@pytest.mark.filterwarnings("ignore:.*support list", "ignore:.*return_complex")
@pytest.mark.parametrize("return_complex", [None, False])
def test_stft_of_a_complex_signal_has_a_gradient(return_complex):
    def transform(x, window):
        y = torch.stft(x, 8, window=window, center=False, return_complex=return_complex)
        return torch.view_as_real(y) if y.is_complex() else y

    x, window = torch.randn(2, 14, dtype=torch.complex64), torch.randn(8)
    actual = with_gradient(transform, x.npu(), window.npu())
    assert_close(actual, with_gradient(transform, x, window), rtol=1e-4, atol=1e-3)


def test_integer_l1_loss():
    x, target = torch.tensor([1, 9, 3]).npu(), torch.tensor([2, 2, 2]).npu()
    assert_close(F.l1_loss(x, target).cpu(), torch.tensor(3))
    assert F.l1_loss(x + 2**60, target, reduction="sum").item() == 3 * 2**60 + 7


@pytest.mark.parametrize("order", [0, 1, math.inf, -math.inf])
def test_embedding_rows_shrink_by_any_norm(order):
    table, ids = torch.randn(6, 4) * torch.tensor([1, 0, 9, 1]), torch.tensor([[0, 3], [3, 5]])
    ours = torch.embedding_renorm_(table.npu(), ids.npu(), 2.5, order)
    assert_close(ours.cpu(), torch.embedding_renorm_(table, ids, 2.5, order))


def test_the_lists_of_a_foreach_call_may_span_devices():
    places = ["npu:0", "cpu", "npu:1"]
    values = [torch.full((2,), float(i), device=place) for i, place in enumerate(places)]
    copies = [torch.empty(2, device=place) for place in places[1:] + places[:1]]
    torch._foreach_copy_(copies, torch._foreach_add(values, 1))
    assert [one.tolist() for one in copies] == [[1, 1], [2, 2], [3, 3]]
    with pytest.raises(RuntimeError, match="same device"):
        torch._foreach_add(values, copies)
