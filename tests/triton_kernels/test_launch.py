"""A launch is work of the device like any other, and is held to the chip's limits."""

import gc
import traceback
import warnings
import weakref

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.cann import extension
from triton.runtime.libentry import libentry

from support import cuda_only, held_back, run_process


@libentry()
@triton.jit
def scale(out, x, factor, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) * factor, at < n)


def scaled(x, factor):
    out = torch.empty_like(x)
    scale[(triton.cdiv(x.numel(), 24),)](out, x, factor, x.numel(), BLOCK=24, multibuffer=True)
    return out


@pytest.fixture(params=["by default", "interpreted"])
def either_way(request):
    if request.param == "interpreted":
        request.getfixturevalue("interpreted")


def test_a_view_is_written_in_place(either_way):
    base = torch.ones(3, 40, device="npu")
    scale[(2,)](base[1], base[2, 5:], 3.0, 30, BLOCK=24)
    expected = torch.ones(3, 40)
    expected[1, :30] = 3
    assert torch.equal(base.cpu(), expected)


def test_a_launch_comes_after_the_work_of_its_stream(either_way):
    x, stream = torch.zeros(100, device="npu"), torch.npu.Stream()
    scaled(x, 2.0)
    torch.npu.synchronize()
    with torch.npu.stream(stream):
        torch.npu._sleep(50_000_000)
        x.fill_(4)
        assert (scaled(x, 2.0) + 1).tolist() == [9] * 100


@cuda_only
def test_a_compiled_launch_does_not_wait():
    x = torch.ones(100, device="npu")
    assert scale[(5,)](x, x, 2.0, 100, BLOCK=24).is_compiled
    with held_back():
        scale[(5,)](x, x, 2.0, 100, BLOCK=24)
    assert x.tolist() == [4] * 100


def test_a_launch_on_another_device():
    x = torch.ones(30, device="npu:1")
    assert scaled(x, 2.0).tolist() == [2] * 30
    with pytest.raises(ValueError, match="`x` of scale is on npu:0, not on npu:1"):
        scale[(2,)](x, x.to("npu:0"), 2.0, 30, BLOCK=24)


def test_a_graph_replays_a_launch(either_way):
    x, calls, graph = (
        torch.ones(50, device="npu"),
        torch.ones(50, device="npu"),
        torch.npu.NPUGraph(),
    )
    with torch.npu.graph(graph):
        y = scaled(x + 1, 3.0) - 1
        scale[(3,)](calls, calls, 2.0, 50, BLOCK=24)
    for value in (2, 5):
        x.fill_(value)
        graph.replay()
        assert y.tolist() == [(value + 1) * 3 - 1] * 50
    assert calls.tolist() == [4] * 50


@triton.autotune([triton.Config({"BLOCK": size}) for size in (7, 48)], ["n"], reset_to_zero=["out"])
@triton.jit
def total(out, x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out, tl.sum(tl.load(x + at, at < n)) / 2)


def half_the_sum(x):
    out = x.new_zeros(1)
    total[lambda chosen: (triton.cdiv(x.numel(), chosen["BLOCK"]),)](out, x, x.numel())
    return out


def test_autotuning():
    assert half_the_sum(torch.arange(100.0, device="npu")).item() == 2475
    assert total.best_config in total.configs


def test_heuristics():
    x = torch.ones(30, device="npu")
    triton.heuristics({"BLOCK": lambda given: given["n"] // 2})(scale)[(2,)](x, x, 2.0, 30)
    assert x.tolist() == [2] * 30


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_under_torch_compile(backend):
    def model(x, cache):
        y = scaled(x.view(-1) + 1, 0.5)
        scale[(1,)](cache[1], y, 2.0, 10, BLOCK=12)
        return y + half_the_sum(y)

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=backend != "inductor")
    x, cache = torch.arange(60.0).view(3, 20), torch.zeros(2, 10, device="npu")
    y = (x.view(-1) + 1) / 2
    torch.testing.assert_close(compiled(x.npu(), cache).cpu(), y + y.sum() / 2)
    assert cache.tolist() == [[0] * 10, (2 * y[:10]).tolist()]


@triton.jit
def add_pairs(out, pairs, N: tl.constexpr):
    total = tl.zeros((N,), tl.float32)
    for i in tl.static_range(len(pairs)):
        if pairs[i][1] < 0:
            return
        total += tl.load(pairs[i][0] + tl.arange(0, N)) * pairs[i][1]
    tl.store(out + tl.arange(0, N), total)


def test_tuples_of_arguments_are_not_kept_alive():
    out, x = torch.zeros(3, device="npu"), torch.ones(3, device="npu")
    kernel = add_pairs[(1,)](out, ((x, 2.0), (x + 1, 1)), 3)
    add_pairs[(1,)](out, ((x, 5.0), (x, -2.0)), 3)
    assert out.tolist() == [4] * 3 and "%out: !tt.ptr<f32>" in kernel.asm["ttir"]
    watched = weakref.ref(x)
    del x
    gc.collect()
    assert watched() is None


def test_the_driver_describes_the_chip():
    driver, chip = triton.runtime.driver.active, torch.npu.get_device_properties(0)
    properties = driver.utils.get_device_properties(0)
    assert properties["num_aicore"] == chip.cube_core_num
    assert properties["num_vectorcore"] == chip.vector_core_num
    assert driver.get_current_target().backend == "npu"
    assert driver.get_active_torch_device() == torch.device("npu", 0)
    assert sum(backend.driver.is_active() for backend in triton.backends.backends.values()) == 1
    x = torch.ones(10, device="npu")
    assert triton.testing.do_bench(lambda: scaled(x, 2.0), warmup=1, rep=2) > 0


@triton.jit
def sum_through_table(out, table):
    source = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.program_id(0), tl.sum(tl.load(source + tl.arange(0, 3))))


def test_pointers_from_a_table(either_way):
    tensors = [torch.full((3,), value, device="npu") for value in (1.0, 5.0)]
    out = torch.zeros(2, device="npu")
    sum_through_table[(2,)](out, torch.tensor([x.data_ptr() for x in tensors]).npu())
    assert out.tolist() == [3, 15]


def test_a_pointer_into_no_tensor_raises(interpreted):
    with pytest.raises(RuntimeError, match="loads the address 0x40, which is in no tensor"):
        sum_through_table[(1,)](torch.zeros(1, device="npu"), torch.tensor([64]).npu())


@pytest.mark.parametrize("size", [30, 30_000])
@pytest.mark.parametrize("short", ["out", "x"])
def test_an_access_outside_a_tensor_raises_at_its_line(interpreted, short, size):
    tensors = {name: torch.ones(size - (name == short), device="npu") for name in ("out", "x")}
    program, verb = (size - 1) // 24, "loads" if short == "x" else "writes"
    message = rf"scale: program \({program}, 0, 0\) {verb} element {size - 1} of `{short}`"
    with pytest.raises(RuntimeError, match=message) as caught:
        scale[(program + 1,)](**tensors, factor=2.0, n=size, BLOCK=24)
    frame = traceback.extract_tb(caught.tb)[-1]
    assert (frame.filename, frame.name) == (__file__, "scale")
    assert frame.line.startswith("tl.store(out + at")


def test_the_grid_is_limited(monkeypatch):
    x = torch.ones(65536, device="npu")
    scale[(65535,)](x, x, 2.0, 65536, BLOCK=1)
    scale[(0,)](x, x, 2.0, 65536, BLOCK=1)
    with pytest.raises(RuntimeError, match=r"has 65536 programs.*triton-grid"):
        scale[(256, 256)](x, x, 2.0, 65536, BLOCK=1)
    monkeypatch.setenv("TRITON_ALL_BLOCKS_PARALLEL", "1")
    scale[(65536,)](x, x, 2.0, 65536, BLOCK=1)
    assert x.tolist() == [4] * 65535 + [2]


@triton.jit
def add_in_a_loop(x, y, n, BLOCK: tl.constexpr):
    for first in range(0, n, BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(x + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


def test_blocks_that_overflow_the_buffer_warn_with_their_sizes(interpreted):
    x = torch.ones(10, device="npu")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        add_in_a_loop[(1,)](x, x, 10, 8192)
        add_in_a_loop[(1,)](x, x, 10, 16384, multibuffer=False)
    sizes = r"256 KiB of the 192 KiB on chip: 128 KiB for fp32\[16384\] from line \d+, double"
    with pytest.warns(UserWarning, match=sizes) as caught:
        add_in_a_loop[(1,)](x, x, 10, 16384)
    assert caught[0].filename == __file__
    assert x.tolist() == [8] * 10


def test_wide_unsigned_tensors_warn():
    with pytest.warns(UserWarning, match="`out` is a tensor of uint32"):
        scaled(torch.ones(4, dtype=torch.int32, device="npu").view(torch.uint32), 2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(4)}, ValueError, r"cpu tensor\?\): `x` of scale is on cpu"),
        ({"multi_buffer": True}, KeyError, "multi_buffer was specified but unrecognised"),
        ({"BLOCK": 0}, triton.CompilationError, "arange needs"),
        ({"BLOCK": 1 << 21}, triton.CompilationError, "exceeds triton maximum"),
        ({"grid": (-1,)}, ValueError, "none of them negative"),
    ],
)
def test_a_bad_launch_is_refused(change, error, message):
    x = torch.ones(4, device="npu")
    arguments = {"grid": (1,), "out": x, "x": x, "factor": 2.0, "n": 4, "BLOCK": 4} | change
    with pytest.raises(error, match=message):
        scale[arguments.pop("grid")](**arguments)


@triton.jit
def talkative(x):
    value = tl.load(x + tl.program_id(0))
    tl.device_print("value", value)
    tl.device_assert(value < 7, "too large")


def test_printing_and_assertions(interpreted, capsys):
    with pytest.raises(RuntimeError, match=r"fails in program \(1, 0, 0\): too large"):
        talkative[(2,)](torch.tensor([3, 8]).npu(), debug=True)
    assert capsys.readouterr().out == "pid (0, 0, 0) value: 3\npid (1, 0, 0) value: 8\n"


@triton.jit
def sort_in_place(x, N: tl.constexpr):
    tl.store(x + tl.arange(0, N), extension.sort(tl.load(x + tl.arange(0, N))))


@cuda_only
def test_what_cannot_be_compiled_is_interpreted_with_one_notice():
    x = torch.tensor([3.0, 2, 1, 0]).npu()
    with pytest.warns(UserWarning, match="sort_in_place is interpreted") as caught:
        sort_in_place[(1,)](x, 3)
        sort_in_place[(1,)](x, 4)
    assert len(caught) == 1 and x.tolist() == [0, 1, 2, 3]


SCRIPT = """
import sys, torch, torch_npu
assert "triton" not in sys.modules
import triton, triton.language as tl

@triton.jit
def normalise(x):
    block = tl.load(x + tl.arange(0, 3))
    tl.store(x + tl.arange(0, 3), block * block / block.sum() + tl.cdiv(1, 2) + tl.sum(block) - 8)

x = torch.tensor([1, 3, 4], dtype=torch.bfloat16, device="npu")
normalise[(1,)](x)
assert x.tolist() == [1.125, 2.125, 3], x
"""


def test_triton_is_imported_only_by_the_program_and_its_interpreter_switch_is_right(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    run_process(tmp_path / "script.py", TRITON_INTERPRET=1)


def test_the_dialect_can_be_imported_before_pytorch():
    program = """
import sys, triton
assert "torch" not in sys.modules
from triton.language.extra.cann.extension import extract_slice
assert triton.runtime.driver.active.get_current_target().backend == "npu"
"""
    run_process("-c", program)


def test_the_check_sees_launches(tmp_path):
    racing = """
with torch.npu.stream(torch.npu.Stream()):
    normalise[(1,)](x)
x.zero_()
normalise[(70000,)](torch.ones_like(x))
torch.npu.synchronize()
"""
    (tmp_path / "script.py").write_text(SCRIPT + racing)
    done = run_process("-m", "anynpu", "check", tmp_path / "script.py", check=False)
    assert "Triton kernel normalise" in done.stdout + done.stderr
    assert "triton-grid" in done.stdout + done.stderr
