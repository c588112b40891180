"""What Ascend refuses raises, and what only its manuals rule out warns."""

import itertools
import types
import warnings

import pytest
import torch

import torch_npu
from operators.sweep import each_example, tensors_in
from support import run_python


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype).npu()


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.int32).npu()


def rotary_mul(x, angles, mode="half"):
    return torch_npu.npu_rotary_mul(ones(*x, 16), ones(*angles, 16), ones(*angles, 16), mode)


def pos_emb(x, angles):
    return torch_npu.npu_apply_rotary_pos_emb(*(ones(*one, 64) for one in (x, x, angles, angles)))


def atb_rope(width, neox):
    torch_npu._npu_rotary_embedding(zeros(2), ones(2, 64), ones(2, 64), 64, ones(4, width), neox)


def mrope(head=128, section=(16, 24, 24), dtype=torch.float16):
    x, cache = ones(2, head), ones(4, head, dtype=dtype)
    positions = zeros(len(section), 2) if section else zeros(2)
    torch_npu.npu_mrope(positions, x, x, cache, head, mrope_section=section or None)


def interleave_rope(heads=1, dtype=torch.float16):
    angles = ones(1, heads, 2, 64, dtype=dtype)
    torch_npu.npu_interleave_rope(ones(1, 2, 2, 64, dtype=dtype), angles, angles)


def loss(ignore_index):
    torch_npu.npu_cross_entropy_loss(ones(2, 4), zeros(2).long(), ignore_index=ignore_index)


def loss_grad(reduction):
    torch_npu.npu_cross_entropy_loss_backward(
        ones(1), ones(2, 4), zeros(2).long(), reduction=reduction, ignore_index=1
    )


def scatter_nd(dtype, *indices):
    updates = ones(*indices[:-1], 2, dtype=dtype)
    torch_npu.npu_scatter_nd_update(ones(4, 2, dtype=dtype), zeros(*indices), updates)


def scatter(dtype):
    torch_npu.scatter_update(ones(1, 4, dtype=dtype), zeros(1), ones(1, 2, dtype=dtype), 1)


def scatter_kv(heads):
    caches = ones(1, 4, 1, 16), ones(1, 4, heads, 16)
    torch_npu.npu_scatter_pa_kv_cache(
        ones(1, 1, 16), ones(1, heads, 16), *caches, zeros(1), cache_mode="Norm"
    )


def add_rms_norm(rows, dtype):
    torch_npu.npu_add_rms_norm(ones(rows, 16), ones(rows, 16), ones(16, dtype=dtype))


def route(active_num, capacity=-1):
    padding = {"drop_pad_mode": int(capacity > 0), "expert_capacity": capacity}
    torch_npu.npu_moe_init_routing_v2(
        ones(4, 8), zeros(4, 1), active_num=active_num, expert_num=2, **padding
    )


F16, F32 = torch.float16, torch.float32
SITES = itertools.count()

# A function, arguments within the limit, and arguments beyond it.
REFUSED = [
    ("rotary-layout", rotary_mul, [(2, 8, 2), (1, 1, 2)], [(2, 9, 2), (1, 1, 2)]),
    ("rotary-layout", rotary_mul, [(4, 32, 1), (4, 1, 1)], [(4, 32, 2), (4, 1, 2)]),
    ("rotary-layout", pos_emb, [(2, 3, 2), (2, 3, 1)], [(2, 3, 2), (2, 1, 1)]),
    ("rotary-layout", atb_rope, [64, False], [32, False]),
    ("ignored-argument", atb_rope, [64, True], [32, True]),
]
WARNED = [
    ("rotary-shape", rotary_mul, [(2, 3, 4), (2, 3, 1)], [(2, 3, 4), (1, 3, 4)]),
    ("rotary-shape", rotary_mul, [(1, 2, 999), (1, 2, 1)], [(1000, 2, 2), (1, 2, 1)]),
    ("rotary-shape", rotary_mul, [(5, 4), (5, 1)], [(5, 4), (1, 4)]),
    (
        "rotary-shape",
        rotary_mul,
        [(2, 3, 4), (1, 3, 1), "interleave"],
        [(2, 3, 4), (2, 3, 1), "interleave"],
    ),
    ("rotary-pos-emb-form", pos_emb, [(2, 3, 2), (2, 3, 1)], [(2, 3, 2), (1, 3, 1)]),
    ("fused-form", mrope, [64, ()], [48, ()]),
    ("fused-form", mrope, [], [128, (32, 16, 16)]),
    ("fused-form", mrope, [], [128, (), F32]),
    ("fused-form", interleave_rope, [], [2]),
    ("fused-form", interleave_rope, [], [1, F32]),
    ("fused-form", lambda rows: torch_npu.npu_swiglu(ones(rows, 4)), [1], [0]),
    ("fused-form", lambda *shape: torch_npu.npu_clipped_swiglu(ones(*shape)), [1, 4], [4]),
    ("fused-form", lambda dtype: torch_npu.npu_silu(ones(4, dtype=dtype)), [F16], [torch.bfloat16]),
    ("fused-form", add_rms_norm, [2, F16], [2, F32]),
    ("fused-form", add_rms_norm, [2, F16], [0, F16]),
    (
        "fused-form",
        lambda dtype: torch_npu.npu_gemma_rms_norm(ones(2, 16), ones(16, dtype=dtype)),
        [F16],
        [F32],
    ),
    (
        "fused-form",
        lambda dtype: torch_npu.npu_top_k_top_p(ones(2, 8), ones(2, dtype=dtype)),
        [F16],
        [F32],
    ),
    ("fused-form", scatter_nd, [torch.int64, 1, 1], [torch.int16, 1, 1]),
    ("fused-form", scatter_nd, [F16, 1, 1], [F16, 1]),
    ("fused-form", scatter, [torch.int32], [torch.int64]),
    ("fused-form", scatter_kv, [1], [2]),
    ("fused-form", lambda k: torch_npu.npu_moe_gating_top_k_softmax(ones(2, 8), None, k), [1], [0]),
    (
        "fused-form",
        lambda n: torch_npu.npu_moe_gating_top_k(ones(2, 8), 1, group_count=n),
        [2],
        [4],
    ),
    ("fused-form", lambda n: torch_npu.npu_moe_gating_top_k(ones(2, 8), 1, renorm=n), [0], [1]),
    ("fused-form", route, [-1], [-2]),
    ("fused-form", route, [-1, 3], [-1, 4]),
    ("cross-entropy-form", loss, [3], [4]),
    ("cross-entropy-form", loss_grad, ["sum"], ["mean"]),
]


def from_a_new_site(call):
    """A rule warns once for each line."""
    code = call.__code__.replace(co_filename=f"site {next(SITES)}")
    return types.FunctionType(code, globals(), argdefs=call.__defaults__)


def assert_silent(call, arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        from_a_new_site(call)(*arguments)


@pytest.mark.parametrize(("rule", "call", "within", "beyond"), REFUSED)
def test_refused(rule, call, within, beyond):
    assert_silent(call, within)
    with pytest.raises(RuntimeError, match=rule):
        call(*beyond)


@pytest.mark.parametrize(("rule", "call", "within", "beyond"), WARNED)
def test_warned_of(rule, call, within, beyond):
    assert_silent(call, within)
    with pytest.warns(UserWarning, match=rule):
        from_a_new_site(call)(*beyond)


@pytest.fixture
def internal_formats():
    torch.npu.config.allow_internal_format = True
    yield
    torch.npu.config.allow_internal_format = False


def takes_only_base_formats(example):
    names = "swiglu", "geglu", "mrope", "moe_gating_top_k", "moe_token_permute", "top_k_top_p"
    return example.record.name.removeprefix("npu::npu_") in names


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("internal_formats")
@each_example(takes_only_base_formats)
def test_an_internal_format_is_refused(example):
    arguments = example.on("npu")
    name = next(name for name, x in arguments.items() if tensors_in(x) and x.is_floating_point())
    tiled = torch_npu.npu_format_cast(arguments[name], 29)
    with pytest.raises(RuntimeError, match=f"do not support internal format, which {name} has"):
        example.record.op(**arguments | {name: tiled})
    example.record.op(**arguments | {name: torch_npu.npu_format_cast(tiled, 2)})


@pytest.mark.usefixtures("internal_formats")
def test_a_norm_takes_an_internal_format_before_the_950():
    y, _ = torch_npu.npu_rms_norm(torch_npu.npu_format_cast(ones(16, 16), 29), ones(16), 0.0)
    assert torch.equal(y, ones(16, 16))


def test_the_310p():
    code = """
        import pytest
        x, experts = torch.ones(1, 2, 2, 64).half().npu(), torch.zeros(2, 1).int().npu()
        rows = x[0, 0]
        torch_npu.npu_rotary_mul(x, x, x)
        with pytest.raises(RuntimeError, match="only support rotary_mode with half"):
            torch_npu.npu_rotary_mul(x, x, x, "interleave")
        with pytest.raises(RuntimeError, match="rotate has no effect"):
            torch_npu.npu_rotary_mul(x, x, x, "half", x.new_ones(64, 64))
        with pytest.raises(RuntimeError, match="rotary-jit"):
            torch_npu.npu_rotary_mul_backward(*[x[0]] * 4)
        with pytest.raises(RuntimeError, match="missing-operator"):
            torch_npu.npu_top_k_top_p(rows)
        with pytest.raises(RuntimeError, match="missing-operator"):
            torch_npu.npu_moe_init_routing(rows, experts, experts, 2)
        with pytest.raises(RuntimeError, match="drop_pad_mode has no effect"):
            torch_npu.npu_moe_init_routing_v2(
                rows, experts, expert_num=2, expert_capacity=1, drop_pad_mode=1
            )
        with pytest.warns(UserWarning, match="32 bytes"):
            torch_npu.npu_rms_norm(rows[:, :8], rows[0, :8])
        with pytest.warns(UserWarning, match="unlisted-chip"):
            torch_npu.npu_clipped_swiglu(rows)
    """
    run_python(code, ANYNPU_CHIP="310P")
