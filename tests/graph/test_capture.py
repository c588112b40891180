import copy
import gc
import json
import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import torch_npu
from support import LONG_SLEEP, cuda_only, host_only, run_python


def capture(function, **options):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, **options):
        result = function()
    return graph, result


@pytest.mark.skipif(not hasattr(torch.accelerator, "Graph"), reason="needs a later torch")
@pytest.mark.parametrize("mode", ["default", "relaxed"])
def test_the_accelerators_graph(mode, tmp_path):
    x, stream = torch.zeros(5, device="npu"), torch.Stream()
    first = torch.accelerator.Graph(capture_error_mode=mode)
    with pytest.raises(RuntimeError, match="preceding successful capture"):
        first.replay()
    with stream, first:
        y = x + 1
        if mode == "relaxed":
            torch.npu.default_stream().synchronize()
        else:
            with pytest.raises(RuntimeError, match="captur"):
                torch.npu.default_stream().synchronize()
    second = torch.accelerator.Graph(keep_graph=True, pool=first.pool())
    with stream, second:
        z = y * 2
    second.instantiate()
    assert second.pool() == first.pool()

    x.fill_(3)
    first.replay()
    second.replay()
    assert z.tolist() == [8] * 5
    second.debug_dump(str(tmp_path / "graph.json"))
    assert json.loads((tmp_path / "graph.json").read_text())["steps"]
    second.reset()
    with pytest.raises(RuntimeError, match="preceding successful capture"):
        second.replay()


def test_capture_runs_nothing_and_replay_reads_current_inputs():
    x, count = torch.zeros(5, device="npu"), torch.zeros((), device="npu")

    def step():
        assert torch.npu.is_current_stream_capturing()
        count.add_(1)
        return torch.where(x > 2, x * 2, count)

    graph, y = capture(step)
    assert not torch.npu.is_current_stream_capturing()
    assert count.item() == 0
    address = y.data_ptr()
    for replay in (1, 2, 3):
        values = torch.arange(5.0) * replay
        x.copy_(values)
        graph.replay()
        assert_close(y.cpu(), torch.where(values > 2, values * 2, replay))
    assert y.data_ptr() == address


def resized_out(x):
    return torch.var(x, 1, out=x.new_empty(0))


def indices(x):
    return x.abs().mul(100).long().remainder(8)


OPERATORS = {
    "layer_norm": lambda x: F.layer_norm(x.bfloat16(), [8]).float(),
    "convolution": lambda x: F.conv2d(x[None, None], x[None, None, :3, :3], padding=1),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None].half()] * 3).float(),
    "embedding": lambda x: F.embedding(indices(x), x),
    "cross_entropy": lambda x: F.cross_entropy(x, indices(x)[0]),
    "index": lambda x: x[indices(x)[0], indices(x)[1]],
    "index_put": lambda x: x.clone().index_put_((indices(x)[0],), x, accumulate=True),
    "factories": lambda x: x + torch.arange(8, device=x.device) + torch.eye(8, device=x.device),
    "foreach": lambda x: torch.cat(torch._foreach_mul([x, x.t()], 3)),
    "sort": lambda x: x.t().sort(0).values,
    "resized_out": resized_out,
    "cpu_scalar": lambda x: x.masked_fill(x > 0, torch.tensor(2.5)) * torch.tensor(3.0),
    "repeat_interleave": lambda x: x.repeat_interleave(indices(x)[0] * 0 + 2, 0, output_size=16),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_replay_as_on_the_cpu(name):
    x = torch.zeros(8, 8, device="npu")
    graph, y = capture(lambda: OPERATORS[name](x))
    assert y.stride() == OPERATORS[name](x).stride()
    for _ in range(2):
        values = torch.randn(8, 8)
        x.copy_(values)
        graph.replay()
        assert_close(y.cpu(), OPERATORS[name](values), atol=2e-2, rtol=2e-2)


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a.mul_(0.5),
    lambda a, b: (a @ b).tanh(),
    lambda a, b: torch.where(a > b, a, b * 2),
    lambda a, b: F.layer_norm(a, [4]) + b.t(),
    lambda a, b: a.t().contiguous(),
    lambda a, b: torch_npu.npu_rms_norm(a, b[0].clone())[0],
]


@given(st.lists(st.tuples(st.sampled_from(STEPS), *[st.integers(0, 2)] * 3), min_size=1))
def test_random_programs_replay_as_in_eager_mode(program):
    def run(inputs):
        values = [x.clone() for x in inputs]
        for step, target, a, b in program:
            values[target] = step(values[a], values[b])  # Frees a block for the pool to reuse.
        return values

    inputs = [torch.zeros(4, 4, device="npu") for _ in range(3)]
    graph, results = capture(lambda: run(inputs))
    for x in inputs:
        x.normal_()
    graph.replay()
    assert_close(results, run(inputs))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_experts_follow_the_routing_of_each_replay(dtype):
    x = torch.zeros(12, 16, dtype=dtype, device="npu")
    weight = torch.randn(4, 16, 32, device="npu").to(dtype)

    def experts():
        chosen = x[:, :4].float().topk(2).indices.int()
        rows, order = torch_npu.npu_moe_token_permute(x, chosen)
        sizes = (chosen.reshape(-1, 1) == torch.arange(4, device="npu")).sum(0)
        (hidden,) = torch_npu.npu_grouped_matmul(
            [rows], [weight], group_list=sizes, split_item=2, group_type=0, group_list_type=1
        )
        return torch_npu.npu_moe_token_unpermute(torch_npu.npu_swiglu(hidden), order, x[:, :2])

    graph, y = capture(experts)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_close(y, experts())


def test_a_whole_training_step_follows_the_cpu():
    reference = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.GELU("tanh"), nn.Linear(8, 3))
    model = copy.deepcopy(reference).npu()
    x, labels = torch.zeros(10, 6, device="npu"), torch.zeros(10, dtype=torch.long, device="npu")

    def step(module, x, labels):
        module.zero_grad()
        loss = F.cross_entropy(module(x), labels)
        loss.backward()
        with torch.no_grad():
            weights = list(module.parameters())
            torch._foreach_add_(weights, [weight.grad for weight in weights], alpha=-0.1)
        return loss.detach()

    graph, loss = capture(lambda: step(model, x, labels))
    assert_close(model.state_dict(), reference.state_dict(), check_device=False)
    for _ in range(3):
        batch = torch.randn(10, 6), torch.randint(3, (10,))
        x.copy_(batch[0]), labels.copy_(batch[1])
        graph.replay()
        assert_close(loss.cpu(), step(reference, *batch), atol=1e-4, rtol=1e-4)
    assert_close(model[1].running_var.cpu(), reference[1].running_var, atol=1e-4, rtol=1e-4)


def test_copies_between_pinned_memory_and_the_device_replay():
    source, target = torch.zeros(4).pin_memory(), torch.zeros(4).pin_memory()
    pageable = torch.ones(4)

    def round_trip():
        both = source.to("npu", non_blocking=True) + pageable.to("npu", non_blocking=True)
        target.copy_(both, non_blocking=True)

    graph, _ = capture(round_trip)
    source.fill_(5)
    graph.replay()
    torch.npu.synchronize()
    assert target.tolist() == [6] * 4


WAITS = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x[0]),
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "masked_select": lambda x: x[x > 0],
    "masked_put": lambda x: x.index_put_((x > 0,), x[:1].clone()),
    "host_indices": lambda x: x[torch.tensor([0, 1])],
    "download": lambda x: x.cpu(),
    "upload": lambda x: torch.ones(3).npu(),
    "other_device": lambda x: x.to("npu:1"),
    "device": lambda x: torch.npu.synchronize(),
    "stream": lambda x: torch.npu.current_stream().synchronize(),
    "stream_query": lambda x: torch.npu.current_stream().query(),
    "event": lambda x: torch.npu.current_stream().record_event().synchronize(),
    "default_stream": lambda x: torch.npu.default_stream().wait_stream(torch.npu.current_stream()),
    "outside_event": lambda x: torch.npu.current_stream().wait_stream(torch.npu.default_stream()),
}


@pytest.mark.parametrize("name", WAITS)
def test_waiting_during_capture_raises_and_the_device_works_on(name):
    x = torch.arange(3.0, device="npu")
    graph = torch.npu.NPUGraph()
    with pytest.raises(RuntimeError, match="captur"), torch.npu.graph(graph):
        WAITS[name](x + 1)
    assert torch.npu.current_stream() == torch.npu.default_stream()
    with pytest.raises(RuntimeError, match="successful capture"):
        graph.replay()
    assert (x + torch.rand(3, device="npu")).floor().tolist() == [0, 1, 2]

    with torch.npu.graph(graph):
        with pytest.raises(RuntimeError, match="captur"):
            WAITS[name](x + 1)
        y = x * 2
    graph.replay()
    assert y.tolist() == [0, 2, 4]


@cuda_only
@pytest.mark.parametrize("mode", ["global", "relaxed"])
def test_the_device_survives_a_wait_inside_a_kernel(mode):
    code = f"""
        import pytest
        x, graph = torch.arange(3.0, device="npu"), torch.npu.NPUGraph()
        with pytest.raises(RuntimeError), torch.npu.graph(graph, capture_error_mode="{mode}"):
            x.histc()
        assert (x + torch.rand(3, device="npu")).floor().tolist() == [0, 1, 2]
        with torch.npu.graph(graph):
            y = x + torch.rand(3, device="npu")
        graph.replay()
        assert y.floor().tolist() == [0, 1, 2]
    """
    run_python(code)


@pytest.mark.parametrize(
    ("mode", "allowed"),
    [("global", [False, False]), ("thread_local", [False, True]), ("relaxed", [True, True])],
)
def test_the_error_mode_says_who_may_wait_for_other_streams(mode, allowed):
    x, seen = torch.ones((), device="npu"), []

    def read():
        with torch.npu.stream(torch.npu.default_stream()):
            try:
                seen.append(x.item() == 1)
            except RuntimeError:
                seen.append(False)

    with torch.npu.graph(torch.npu.NPUGraph(), capture_error_mode=mode):
        read()
        thread = threading.Thread(target=read)
        thread.start(), thread.join()
    assert seen == allowed


def test_side_streams_are_drawn_in_and_must_be_joined():
    x, side = torch.ones(4, device="npu"), torch.npu.Stream()

    def branches(join):
        doubled = x * 2
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            assert torch.npu.is_current_stream_capturing()
            squared = doubled.square()
        if join:
            torch.npu.current_stream().wait_stream(side)
        return squared + doubled

    with pytest.raises(RuntimeError, match="unjoined"):
        capture(lambda: branches(join=False))
    graph, y = capture(lambda: branches(join=True))
    x.fill_(3)
    graph.replay()
    assert y.tolist() == [42] * 4
    assert side.query()


def test_a_replay_is_queued_on_the_current_stream_and_outlives_its_graph():
    x = torch.zeros(4, device="npu")
    graph, y = capture(lambda: torch.where(x > 0, x, 0) + 1)
    graph.replay()  # Loads the kernels.
    torch.npu.synchronize()
    with torch.npu.stream(torch.npu.Stream()):
        x.fill_(1), y.zero_()
        torch.npu._sleep(LONG_SLEEP)
        graph.replay()
        assert not torch.npu.current_stream().query()
        del graph
        assert y.tolist() == [2] * 4


def test_a_graph_stays_on_its_device():
    x = torch.ones(2, device="npu:1")
    with torch.npu.device(1):
        graph, y = capture(lambda: x + 1)
    x.fill_(4)
    graph.replay()
    assert (y.device.index, y.tolist(), torch.npu.current_device()) == (1, [5, 5], 0)


def test_misuse_is_refused(monkeypatch):
    graph = torch.npu.NPUGraph()
    for call in (graph.replay, graph.pool, graph.capture_end):
        with pytest.raises(RuntimeError, match="captur"):
            call()
    with pytest.raises(RuntimeError, match="non-default stream"):
        graph.capture_begin()
    with pytest.raises(RuntimeError, match="capture_error_mode"):
        capture(list, capture_error_mode="strict")
    with pytest.raises(TypeError, match="pool must"):
        capture(list, pool=3)

    done, _ = capture(list)
    with pytest.raises(RuntimeError, match="already owns"), torch.npu.graph(done):
        pass
    with pytest.raises(RuntimeError, match="cannot be replayed"):
        capture(done.replay)
    with pytest.raises(RuntimeError, match="already capturing"):
        capture(graph.capture_begin)
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    with pytest.raises(RuntimeError, match="TASK_QUEUE_ENABLE"):
        capture(list)


@host_only
def test_an_error_at_replay_leaves_the_graph_usable(tmp_path):
    table, index = torch.arange(3.0, device="npu"), torch.tensor([7], device="npu")
    graph, y = capture(lambda: table.index_select(0, index))
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        graph.replay()
    index.fill_(2)
    graph.replay()
    assert y.item() == 2
    graph.debug_dump(tmp_path / "graph.json")
    assert json.loads((tmp_path / "graph.json").read_text())["steps"] == ["aten::index_select"]


def test_blocking_launches_do_not_disturb_a_capture():
    code = """
        import sys
        x, graph = torch.ones(2, 8, device="npu"), torch.npu.NPUGraph()
        with torch.npu.graph(graph, auto_dispatch_capture=True):
            y = torch_npu.npu_rms_norm(x.add_(1).clone(), x[0])[0]
        assert x.sum() == 16
        graph.replay()
        assert torch.npu.current_stream().query() and y.round().sum() == 32
        assert "torch._dynamo" not in sys.modules
    """
    run_python(code, ASCEND_LAUNCH_BLOCKING=1)


def test_graphs_that_share_a_pool_reuse_its_memory():
    x = torch.ones(1 << 20, device="npu")

    def chain():
        y = x
        for _ in range(16):
            y = y + 1
        return y

    first, a = capture(chain)
    weak = torch_npu._C._weak_ref_tensor(a[5::2])
    assert (weak.data_ptr(), weak.stride(), weak.storage_offset()) == (a[5:].data_ptr(), (2,), 5)
    allocated = torch.npu.memory_allocated()
    del a
    assert allocated - torch.npu.memory_allocated() >= x.nbytes
    first.replay()
    assert weak.unique().tolist() == [17]

    reserved = torch.npu.memory_reserved()
    second, b = capture(chain, pool=first.pool())
    assert second.pool() == first.pool()
    assert torch.npu.memory_reserved() <= reserved
    bystander = torch.zeros_like(x)
    second.replay()
    assert (b.unique().tolist(), bystander.unique().tolist()) == ([17], [0])


def test_a_pool_handle_can_be_used_again_after_its_graphs_are_gone():
    pool, x, kept = torch.npu.graph_pool_handle(), torch.ones(4, device="npu"), []
    for addend in (1, 2):
        graph, y = capture(lambda addend=addend: x + addend, pool=pool)
        graph.replay()
        kept.append(y)
        graph.reset()
    assert [y[0].item() for y in kept] == [2, 3]


def test_a_mem_pool_keeps_its_memory_to_itself():
    gc.collect(), torch.npu.empty_cache()
    before, pool, size = torch.npu.memory_reserved(), torch.npu.MemPool(), 64 << 20
    with torch.npu.use_mem_pool(pool):
        assert pool.use_count() == 2
        address = torch.empty(size, dtype=torch.uint8, device="npu").data_ptr()
    torch.npu.empty_cache()
    assert pool.use_count() == 1
    assert torch.empty(size, dtype=torch.uint8, device="npu").data_ptr() != address
    with torch.npu.use_mem_pool(pool):
        assert torch.empty(size, dtype=torch.uint8, device="npu").data_ptr() == address
    del pool
    assert torch.npu.memory_reserved() < before + size
    with pytest.raises(TypeError, match="NPUPluggableAllocator"):
        torch.npu.MemPool(object())


def test_a_weak_reference_keeps_the_format():
    x = torch_npu.empty_with_format((32, 32), dtype=torch.half, device="npu", acl_format=29)
    assert torch_npu.get_npu_format(torch_npu._C._weak_ref_tensor(x)) == 29
    with pytest.raises(RuntimeError, match="npu tensor"):
        torch_npu._C._weak_ref_tensor(torch.ones(1))


@pytest.mark.skipif(not hasattr(torch.Stream, "is_capturing"), reason="needs a later PyTorch")
def test_pytorch_sees_which_stream_is_captured():
    x, outer = torch.ones(2).npu(), torch.accelerator.current_stream()
    with torch.npu.graph(torch.npu.NPUGraph()):
        x.add_(1)
        inner = torch.accelerator.current_stream()
        assert inner.is_capturing()
        assert not outer.is_capturing()
    assert not inner.is_capturing()
