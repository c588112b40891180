"""The kernel that multiplies by an integer weight as it lies."""

import random

import pytest
import torch

import torch_npu
from operators.quantized import (
    HALVES,
    assert_close,
    integers,
    on_npu,
    pack_int4,
    randn,
    scales,
    transposed,
    truncated,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*chip rule")

weight_quant = torch_npu.npu_weight_quant_batchmatmul


def any_sizes(seed, odd_step=1):
    """A generator, and M, K and N. Most are aligned as the CUDA form wants them."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rows = rng.choice([1, 1, rng.randint(2, 8), 16, rng.randint(9, 70), rng.randint(71, 300)])
    step = 32 if seed % 4 else odd_step
    inputs, outputs = (step * rng.randint(40 // step, most // step) for most in (2300, 600))
    return rng, rows, inputs, outputs


def stored(weight, bits, along_inputs):
    if bits == 8:
        return transposed(weight) if along_inputs else weight
    return pack_int4(weight.T).T if along_inputs else pack_int4(weight)


@pytest.mark.parametrize("along_inputs", [False, True])
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("seed", range(16))
def test_floats_by_integers(seed, bits, along_inputs):
    rng, rows, inputs, outputs = any_sizes(seed + 16 * bits, 8 if bits == 4 else 1)
    dtype = rng.choice(HALVES)
    run = rng.choice([run for run in (0, 0, 32, 96, 128, 128) if run < inputs])
    shape = (-(-inputs // run), outputs) if run else rng.choice([(outputs,), (1, outputs), (1,)])
    x, weight = randn(rows, inputs, dtype=dtype), integers(inputs, outputs, bits=bits)
    scale, offset = scales(*shape, dtype=dtype), randn(*shape, dtype=dtype) * (seed % 2)
    bias = randn(outputs, dtype=torch.float32 if dtype == torch.bfloat16 else dtype) * (seed % 3)

    def by_input(values):
        return values.double().repeat_interleave(run, 0)[:inputs] if run else values.double()

    y = on_npu(
        weight_quant,
        x,
        stored(weight, bits, along_inputs),
        scale,
        offset if seed % 2 else None,
        bias=bias if seed % 3 else None,
        antiquant_group_size=run,
    )
    exact = x.double() @ ((weight + by_input(offset)) * by_input(scale)) + bias.double()
    assert_close(y, exact, dtype, roundings=1.5)


@pytest.mark.parametrize("along_inputs", [False, True])
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("dtype", "runs"), [(torch.float16, 1), (torch.bfloat16, 5)])
def test_groups_of_floats_by_integers(dtype, runs, bits, along_inputs):
    sizes = [3, 0, 130, 60, 90]
    x, weight = randn(sum(sizes), 160, dtype=dtype), integers(5, 160, 288, bits=bits)
    shape = (5, runs, 288) if runs > 1 else (5, 288)
    scale, offset = scales(*shape, dtype=dtype), randn(*shape, dtype=dtype) * 3
    bias = randn(5, 288, dtype=torch.float32 if dtype == torch.bfloat16 else dtype)
    lying = [stored(one, bits, along_inputs) for one in weight]
    given = torch.stack([one.T for one in lying]).mT if along_inputs else torch.stack(lying)
    (y,) = on_npu(
        torch_npu.npu_grouped_matmul,
        [x],
        [given],
        bias=[bias],
        antiquant_scale=[scale],
        antiquant_offset=[offset],
        group_list=torch.tensor(sizes).cumsum(0),
        split_item=2,
        group_type=0,
    )
    by_run = weight.view(5, runs, -1, 288) + offset.double().view(5, runs, 1, 288)
    exact = (by_run * scale.double().view(5, runs, 1, 288)).flatten(1, 2)
    parts = zip(x.double().split(sizes), exact, bias, strict=True)
    assert_close(y, torch.cat([rows @ one + add for rows, one, add in parts]), dtype, roundings=1.5)


@pytest.mark.parametrize("along_inputs", [False, True])
def test_enough_rows_to_fill_a_gpu(along_inputs):
    x, weight, scale = randn(900, 96).half(), integers(96, 2080, bits=4), scales(3, 2080).half()
    y = on_npu(weight_quant, x, stored(weight, 4, along_inputs), scale, antiquant_group_size=32)
    exact = x.double() @ (weight * scale.double().repeat_interleave(32, 0))
    assert_close(y, exact, torch.float16, roundings=1.5)

    x, scale, bias = integers(900, 96), scales(1), integers(2080, dtype=torch.int32)
    given = stored(weight, 8, along_inputs)
    y = on_npu(torch_npu.npu_quant_matmul, x, given, scale, bias=bias, output_dtype=torch.float16)
    assert_close(y, (x.double() @ weight.double() + bias) * truncated(scale), torch.float16)


@pytest.mark.parametrize("along_inputs", [False, True])
@pytest.mark.parametrize("seed", range(16))
def test_int8_sums_are_exact_and_then_scaled(seed, along_inputs):
    rng, rows, inputs, outputs = any_sizes(seed)
    x, weight = integers(rows, inputs), integers(inputs, outputs)
    bias, scale = integers(outputs, bits=20, dtype=torch.int32), scales(rng.choice([1, outputs]))
    sums = x.double() @ weight.double() + bias

    def product(scale, **options):
        given = stored(weight, 8, along_inputs)
        return on_npu(torch_npu.npu_quant_matmul, x, given, scale, bias=bias, **options)

    assert torch.equal(product(scale, output_dtype=torch.int32), sums.int())
    by_row = scales(rows, size=1)
    y = product(scale, pertoken_scale=by_row, output_dtype=torch.bfloat16)
    assert_close(y, sums * scale * by_row[:, None], torch.bfloat16)

    scale, offset = scale / 64, randn(rng.choice([1, outputs])) * 20
    exact = sums * truncated(scale) + offset.round()
    assert_close(product(scale, offset=offset), exact, torch.int8)
    if len(offset) == len(scale):
        packed = on_npu(torch_npu.npu_trans_quant_param, scale, offset)
        assert_close(product(packed), exact, torch.int8)


@pytest.mark.parametrize("along_inputs", [False, True])
@pytest.mark.parametrize("rows", [1, 30])
def test_sums_beyond_float32_are_exact(rows, along_inputs):
    x, weight = integers(rows, 8192, bits=3) - 124, integers(8192, 32, bits=3) - 124
    given = stored(weight, 8, along_inputs)
    y = on_npu(torch_npu.npu_quant_matmul, x, given, torch.ones(1), output_dtype=torch.int32)
    assert torch.equal(y, (x.double() @ weight.double()).int())


@pytest.mark.parametrize("along_inputs", [False, True])
@pytest.mark.parametrize("rows", [3, 30, 60])
def test_runs_that_are_no_whole_vectors(rows, along_inputs):
    x, weight, scale = randn(rows, 600).half(), integers(600, 40), scales(50, 40).half()
    given = stored(weight, 8, along_inputs)
    (y,) = on_npu(
        torch_npu.npu_grouped_matmul, [x], [given], antiquant_scale=[scale], group_type=-1
    )
    exact = x.double() @ (weight * scale.double().repeat_interleave(12, 0))
    assert_close(y, exact, torch.float16, roundings=1.5)


@pytest.mark.parametrize("start", [16, 1])
@pytest.mark.parametrize("step", [1, 2])
def test_parts_of_larger_tensors(start, step):
    """What lies around them is NaN or 127, and must have no effect."""

    def part(values):
        junk = torch.nan if values.is_floating_point() else 127
        whole = values.new_full((len(values) + 1, 2 * values.shape[1] + 32), junk).npu()
        return whole[:-1, start::step][:, : values.shape[1]].copy_(values)

    x, weight, scale = randn(3, 80).half(), integers(80, 48), scales(1, 48).half()
    exact = x.double() @ (weight * scale.double())
    for given in (part(weight), part(weight.T).T):
        y = weight_quant(part(x), given, part(scale)).cpu()
        assert_close(y, exact, torch.float16, roundings=1.5)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_write_to_the_weight_is_seen_by_a_call_and_a_replay(bits):
    x, scale = randn(2, 256).half(), scales(2, 64).half()
    weight = stored(integers(256, 64, bits=bits), bits, False).npu()
    arguments, graph = (x.npu(), weight, scale.npu()), torch.npu.NPUGraph()
    weight_quant(*arguments, antiquant_group_size=128)
    with torch.npu.graph(graph):
        replayed = weight_quant(*arguments, antiquant_group_size=128)
    for _ in range(2):
        values = integers(256, 64, bits=bits)
        weight.data.copy_(stored(values, bits, False))
        graph.replay()
        exact = x.double() @ (values * scale.double().repeat_interleave(128, 0))
        for y in (replayed, weight_quant(*arguments, antiquant_group_size=128)):
            assert_close(y.cpu(), exact, torch.float16, roundings=1.5)


@pytest.mark.parametrize("bits", [8, 4])
def test_the_weight_is_not_expanded(bits):
    weight = stored(integers(1024, 2048, bits=bits), bits, False).npu()
    x, scale = randn(1, 1024).half().npu(), scales(2048).half().npu()
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    weight_quant(x, weight, scale)
    assert torch.npu.max_memory_allocated() - before < weight.nbytes / 4
