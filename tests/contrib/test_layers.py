import pytest
import torch
from torch import nn
from torch.nn import functional

from detection.geometry import assert_near
from support import run_python
from torch_npu.contrib import function, module
from torch_npu.contrib.module import focus

pytestmark = pytest.mark.filterwarnings("ignore")
# A GPU may convolve in TF32.
COARSE = 1e-2


def test_nothing_is_loaded_until_it_is_used():
    code = """
        import sys
        assert "torch_npu.contrib" not in sys.modules
        assert not hasattr(torch_npu.contrib, "transfer_to_npu")
        assert "torch_npu.contrib.module" not in sys.modules
        from torch_npu.contrib import *
        assert roll is torch_npu.contrib.function.roll and Focus is torch_npu.contrib.Focus
        assert not hasattr(torch_npu.contrib, "missing")
    """
    run_python(code)


def test_small_functions():
    x = torch.randn(2, 3, 4, 5)
    assert_near(function.roll(x.npu(), (-1, 2), (1, 2)), x[:, [1, 2, 0]][:, :, [2, 3, 0, 1]])
    assert_near(function.matmul_transpose(x.npu(), x.npu()), torch.einsum("...ik,...jk", x, x))
    assert_near(function.npu_fast_condition_index_put(x.npu(), x.npu() < 1, 1), x.clamp(min=1))
    with pytest.raises(TypeError, match="bool"):
        function.npu_fast_condition_index_put(x, x.int(), 1)


def test_activations_are_deprecated():
    x = torch.randn(9)
    with pytest.warns(FutureWarning, match="torch.nn.Mish"):
        assert_near(module.Mish()(x.npu()), x * x.exp().log1p().tanh())
    for layer in (module.SiLU(), module.Swish()):
        assert_near(layer(x.npu()), x * x.sigmoid())


@pytest.mark.parametrize(
    "layer",
    [
        module.NpuCachedDropout,
        module.NpuFairseqDropout,
        module.DropoutWithByteMask,
        module.NpuDropPath,
    ],
)
def test_dropout_layers(layer):
    drop, x = layer(0.75), torch.ones(2000, 3).npu()
    module.NpuCachedDropout.enable_dropout_ensemble(drop)
    module.NpuDropPath.enable_droppath_ensemble(drop)
    y = drop(x)
    assert y.unique().tolist() == [0, 4] and y.mean().item() == pytest.approx(1, abs=0.15)
    assert torch.equal(y[:, 0], y[:, 1]) == (layer is module.NpuDropPath)
    assert torch.equal(drop.eval()(x), x)


def test_dropout_functions():
    mask, scores = torch.randn(2, 40, 5)
    expected = (mask + scores / 4).softmax(0)
    given = nn.Identity(), mask.npu(), scores.npu(), 16, 0.5, 0
    assert_near(function.fuse_add_softmax_dropout(False, *given), expected)
    for y in (
        function.fuse_add_softmax_dropout(True, *given),
        function.dropout_with_byte_mask(expected.npu()),
    ):
        assert_near(y, 2 * expected * (y.cpu() != 0))
        assert 60 < y.count_nonzero() < 140


def test_bilstm():
    layer, both, x = module.BiLSTM(3, 4), nn.LSTM(3, 4, bidirectional=True), torch.randn(5, 2, 3)
    reverse = {f"{name}_reverse": value for name, value in layer.bw_rnn.state_dict().items()}
    both.load_state_dict(layer.fw_rnn.state_dict() | reverse)
    assert_near(layer.npu()(x.npu()), both(x)[0], COARSE)


def test_channel_shuffle():
    halves = torch.arange(6.0).view(2, 1, 3, 1).npu()
    assert module.ChannelShuffle(6, 3, False)(*halves).flatten().tolist() == [0, 2, 4, 1, 3, 5]
    parts = module.ChannelShuffle(6)(*halves)
    assert [part.flatten().tolist() for part in parts] == [[0, 3, 1], [4, 2, 5]]


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_label_smoothing(smoothing):
    logits, target = torch.randn(4, 5), torch.randint(5, (4,))
    wanted = torch.full((4, 5), smoothing / 4).scatter(1, target[:, None], 1 - smoothing)
    loss = module.LabelSmoothingCrossEntropy(5, smoothing)(logits.npu(), target.npu())
    assert_near(loss, functional.cross_entropy(logits, wanted))


def test_focus():
    layer, x = module.Focus(1, 3, k=3), torch.randn(2, 1, 6, 8)
    pixels = functional.pixel_unshuffle(x, 2)[:, [0, 2, 1, 3]]
    assert torch.equal(torch.cat(focus.fast_slice(x), 1), pixels)
    assert isinstance(layer.conv, focus.Conv) and focus.autopad((3, 5)) == (1, 2)
    expected = functional.conv2d(pixels, layer.conv.conv.weight, padding=1)
    expected = functional.batch_norm(expected, None, None, training=True).relu()
    assert_near(layer.npu()(x.npu()), expected, COARSE)


def test_deformable_convolution():
    layer, x = module.DCNv2(2, 4, 3, padding=(1, 0), groups=2), torch.randn(1, 2, 5, 6)
    weight = layer.weight.detach().clone()
    expected = functional.conv2d(x, weight, padding=(1, 0), groups=2)
    assert_near(layer.npu()(x.npu()), expected / 2, COARSE)  # Its mask starts at a half.

    given = module.ModulatedDeformConv(2, 4, 3, padding=(1, 0), groups=2, bias=False, pack=False)
    given.load_state_dict({"weight": weight})
    right = torch.tensor([0, 1.0]).repeat(9).view(1, 18, 1, 1).expand(1, 18, 5, 4)
    y = given.npu()((x.npu(), right.npu(), torch.ones(1, 9, 5, 4).npu()))
    assert_near(y[..., :-1], expected[..., 1:], COARSE)


def integers(*shape):
    return torch.randint(-4, 4, shape, dtype=torch.int8)


def loaded(layer, **values):
    layer.load_state_dict(values)
    return layer.npu()


@pytest.mark.parametrize("kind", [module.LinearQuant, module.LinearA8W8Quant])
def test_linear_quant(kind):
    x, weight, bias, scale = integers(3, 16), integers(8, 16), integers(8), torch.arange(8) / 8
    layer = loaded(kind(16, 8, output_dtype=torch.half), weight=weight, bias=bias, scale=scale)
    assert_near(layer(x.npu()), (x.double() @ weight.double().T + bias) * scale, 1e-3)


def test_linear_weight_quant():
    x, weight, bias = integers(3, 64).half(), integers(8, 64), integers(8)
    scale, offset = integers(2, 8, 2) / 4
    layer = module.LinearWeightQuant(64, 8, True, None, torch.half, True, antiquant_group_size=32)
    loaded(layer, weight=weight, bias=bias, antiquant_scale=scale, antiquant_offset=offset)
    restored = (weight.view(8, 2, 32) + offset[..., None]) * scale[..., None]
    assert_near(layer(x.npu()), x.float() @ restored.flatten(1).T + bias, 1e-3)


def test_quant_conv2d():
    x, weight, bias, scale = (
        integers(1, 2, 5, 5),
        integers(3, 2, 3, 3),
        integers(3),
        torch.arange(3) / 4,
    )
    layer = module.QuantConv2d(2, 3, 3, torch.half, stride=2, padding=1, offset_x=1)
    padded = functional.pad(x.double(), [1] * 4, value=1)
    expected = functional.conv2d(padded, weight.double(), bias.double(), 2) * scale.view(3, 1, 1)
    assert_near(loaded(layer, weight=weight, bias=bias, scale=scale)(x.npu()), expected, 1e-3)


@pytest.mark.parametrize("extra_keys", [False, True])
def test_multihead_attention(extra_keys):
    options = {"kdim": 6, "vdim": 4, "add_bias_kv": extra_keys, "add_zero_attn": extra_keys}
    layer, plain = (
        module.MultiheadAttention(8, 2, **options),
        nn.MultiheadAttention(8, 2, **options),
    )
    state = layer.state_dict()
    state["in_proj_bias"] = torch.cat([state.pop(f"{x}_proj.bias") for x in "qkv"])
    plain.load_state_dict(
        {name.replace("_proj.w", "_proj_w", name[0] in "qkv"): x for name, x in state.items()}
    )
    inputs = torch.randn(2, 3, 8), torch.randn(2, 5, 6), torch.randn(2, 5, 4)
    padding, bias = torch.arange(5) >= torch.tensor([[5], [2]]), torch.randn(3, 5)
    expected, weights = plain(*(x.transpose(0, 1) for x in inputs), padding, attn_mask=bias)
    rows = (x.flatten(0, 1).npu() for x in inputs)
    y, found = layer.npu()(*rows, 2, 3, 5, padding.npu(), attn_mask=bias.npu())
    assert_near(y, expected.transpose(0, 1).flatten(0, 1))
    assert_near(found, weights)


def test_quantisation_noise_drops_blocks_of_weights():
    layer, x = (
        module.MultiheadAttention(16, 1, self_attention=True, q_noise=0.5).npu(),
        torch.randn(4, 16).npu(),
    )
    layer(x, None, None, 1, 4, 4)[0].sum().backward()
    kept = (layer.out_proj.weight.grad != 0).view(32, 8)
    assert torch.equal(kept.all(1), kept.any(1)) and 0 < kept.sum() < 256


def test_berts_attention():
    x, mask = torch.randn(6, 128), torch.randn(2, 1, 3, 3)
    kernels, biases, norm = torch.randn(3, 128, 128) / 10, torch.randn(3, 128), torch.randn(2, 128)
    states = functional.layer_norm(x, [128], *norm)
    heads = (states @ kernels + biases[:, None]).view(3, 2, 3, 2, 64).transpose(2, 3)
    expected = functional.scaled_dot_product_attention(*heads, mask, scale=0.1)
    layers = mask.npu(), *kernels.npu(), *biases.npu()
    y, normed = function.npu_fused_attention_with_layernorm(x.npu(), *layers, *norm.npu(), 0.1, 1)
    assert_near(normed, states)
    for result in (y, function.npu_fused_attention(normed, *layers, 0.1, 1)):
        assert_near(result, expected.transpose(1, 2).reshape(6, 128))


def test_a_prefetcher_makes_its_user_wait_for_the_upload():
    batches = [(torch.full((4,), i).pin_memory(), torch.tensor(-i).pin_memory()) for i in (1, 2, 3)]
    side, seen = torch.npu.Stream(), []
    with torch.npu.stream(side):
        torch.npu._sleep(50_000_000)
    prefetcher = module.Prefetcher(batches, side)
    while (batch := prefetcher.next())[0] is not None:
        seen.append([batch[0].sum().item(), batch[1].item()])
    assert seen == [[4, -1], [8, -2], [12, -3]] and prefetcher.next() == (None, None)


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ({}, [200, 100, 100]),
        ({"brightness": (0.5, 0.5)}, [100, 50, 50]),
        ({"contrast": (0, 0)}, [130] * 3),
        ({"saturation": (0.5, 0.5)}, [165, 115, 115]),
        ({"hue": (1 / 3, 1 / 3)}, [100, 200, 100]),
    ],
)
def test_colour_jitter(option, expected):
    image = pytest.importorskip("PIL.Image").new("RGB", (2, 2), (200, 100, 100))
    assert module.FusedColorJitter(**option)(image).getpixel((0, 0)) == pytest.approx(
        expected, abs=1
    )
