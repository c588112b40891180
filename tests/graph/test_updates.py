import contextlib
import threading

import pytest
import torch
from torch.testing import assert_close

import torch_npu
from attention.reference import reference

HEADS, SIZE, BLOCK = 2, 32, 16


@contextlib.contextmanager
def updating(stream, handle):
    with torch.npu.stream(stream):
        torch.npu.graph_task_update_begin(stream, handle)
        try:
            yield
        finally:
            torch.npu.graph_task_update_end(stream)


def in_group(function):
    stream = torch.npu.current_stream()
    torch.npu.graph_task_group_begin(stream)
    result = function()
    return torch.npu.graph_task_group_end(stream), result


class Decode:
    """One token for each of two sequences, over a paged cache of three blocks each."""

    def __init__(self):
        self.query = torch.randn(2, HEADS, SIZE, device="npu").half()
        self.key, self.value = torch.randn(2, 6, BLOCK, HEADS, SIZE, device="npu").half()
        self.table = torch.tensor([[4, 0, 2], [1, 5, 3]], dtype=torch.int32, device="npu")
        self.lse = torch.empty(1, device="npu").half()

    def expected(self, lengths):
        def tokens(cache, item):
            return (
                cache.cpu()[self.table[item].cpu()].flatten(0, 1)[: lengths[item]].transpose(0, 1)
            )

        queries = self.query.cpu().unsqueeze(2)
        rows = [
            reference(queries[i], tokens(self.key, i), tokens(self.value, i), 0.2)[0]
            for i in range(2)
        ]
        return torch.stack(rows).squeeze(2).half()

    def check(self, out, lengths):
        assert_close(out.cpu().view_as(self.query), self.expected(lengths), atol=6e-3, rtol=6e-3)

    def _operands(self):
        return self.query.unsqueeze(2), self.key.flatten(2), self.value.flatten(2)

    def score(self, lengths, out=None):
        operator = torch_npu.npu_fused_infer_attention_score
        options = {"num_heads": HEADS, "scale": 0.2, "actual_seq_lengths_kv": lengths}
        options |= {"input_layout": "BNSD", "block_table": self.table, "block_size": BLOCK}
        if out is None:
            return operator(*self._operands(), **options)[0]
        return operator.out(*self._operands(), **options, out=[out.unsqueeze(2), self.lse])[0]

    def score_v2(self, lengths):
        options = {"num_query_heads": HEADS, "softmax_scale": 0.2, "actual_seq_kvlen": lengths}
        options |= {"input_layout": "BNSD", "block_table": self.table, "block_size": BLOCK}
        return torch_npu.npu_fused_infer_attention_score_v2(*self._operands(), **options)[0]

    def paged(self, lengths, out=None):
        out = torch.empty_like(self.query) if out is None else out
        lengths = torch.tensor(lengths, dtype=torch.int32)
        torch_npu._npu_paged_attention(
            self.query, self.key, self.value, HEADS, HEADS, 0.2, self.table, lengths, out
        )
        lengths.zero_()  # The call has taken its values.
        return out


@pytest.mark.parametrize("form", ["score", "paged"])
def test_attention_outside_a_group_keeps_its_lengths(form):
    decode, graph = Decode(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        out = getattr(decode, form)([20, 7])
    decode.query.normal_(), decode.table.copy_(decode.table.flip(0))
    graph.replay()
    decode.check(out, [20, 7])


@pytest.mark.parametrize("replay_first", [False, True])
@pytest.mark.parametrize("form", ["score", "paged"])
def test_task_groups_take_new_lengths(form, replay_first):
    decode, graph, side = Decode(), torch.npu.NPUGraph(), torch.npu.Stream()
    attend, layers = getattr(decode, form), []
    with torch.npu.graph(graph):
        decode.query.neg_()
        for _ in range(2):
            event, out = torch.npu.ExternalEvent(), torch.empty_like(decode.query)
            event.wait(), event.reset()
            layers.append((in_group(lambda out=out: attend([1, 1], out))[0], event, out))
        mean = (layers[0][2] + layers[1][2]) / 2

    for lengths in ([20, 7], [48, 33], [3, 16]):
        if replay_first:
            graph.replay()
        for handle, event, out in layers:
            with updating(side, handle):
                attend(lengths, out)
            event.record(side)
        if not replay_first:
            graph.replay()
        decode.check(mean, lengths)


@pytest.mark.parametrize("replay_first", [False, True])
def test_auto_dispatch_updates_each_operator(replay_first):
    decode, graph = Decode(), torch.npu.NPUGraph()
    with torch.inference_mode(replay_first), torch.npu.graph(graph, auto_dispatch_capture=True):
        outs = [decode.score([1, 1]) * 1, decode.score_v2([1, 1]), decode.paged([1, 1])]

    def step(inputs, lengths):
        calls = [lambda: graph.update(inputs), graph.replay]
        for call in reversed(calls) if replay_first else calls:
            call()
        for out, each in zip(outs, lengths, strict=True):
            decode.check(out, each)

    def named(lengths):
        on_cpu = torch.tensor(lengths, dtype=torch.int32)
        return {
            "actual_seq_lengths_kv": lengths,
            "actual_seq_kvlen": lengths,
            "context_lens": on_cpu,
        }

    step([named([20, 7])], [[20, 7]] * 3)
    step([named([5, 48]), {}, named([17, 2])], [[5, 48], [20, 7], [17, 2]])
    with pytest.raises(RuntimeError, match="each of the 3"):
        graph.update([{}, {}])
    with pytest.raises(RuntimeError, match="auto_dispatch_capture"):
        torch.npu.NPUGraph().update([{}])


def test_auto_dispatch_updates_packed_training_attention():
    x = torch.randn(12, HEADS, SIZE, device="npu").half().requires_grad_()

    def attend(ends):
        ends = torch.tensor(ends)
        out = torch_npu.npu_fusion_attention_v3(
            x, x, x, HEADS, "TND", scale=0.2, actual_seq_qlen=ends, actual_seq_kvlen=ends
        )[0]
        return out.detach(), torch.autograd.grad(out, x, x.detach())[0]

    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        results = attend([6, 12])
    graph.update([dict.fromkeys(["actual_seq_qlen", "actual_seq_kvlen"], torch.tensor([2, 12]))])
    graph.replay()
    assert_close(results, attend([2, 12]), atol=1e-2, rtol=1e-2)


def test_a_handler_makes_any_operator_updatable(monkeypatch):
    handlers = torch_npu.npu._npugraph_handlers.npugraph_handler._NPU_GRAPH_OP_HANDLERS
    monkeypatch.setitem(handlers, "roll", None)

    @torch.npu.register_npu_graph_handler("roll")
    class Roll(torch.npu.NpuGraphOpHandler):
        @classmethod
        def update_args(cls, dispatch_record, update_input):
            dispatch_record.args[1] = [update_input["shift"]]

    x, graph = torch.arange(4, device="npu"), torch.npu.NPUGraph()
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        y = x.roll(1) * 10
    graph.update([{"shift": 2}])
    graph.replay()
    assert y.tolist() == [20, 30, 0, 10]


@pytest.mark.parametrize("resets", [False, True])
def test_a_captured_wait_holds_each_replay_until_a_record(resets):
    x, event, side = torch.zeros(2, device="npu"), torch.npu.ExternalEvent(), torch.npu.Stream()
    graph, follower = torch.npu.NPUGraph(), torch.npu.Stream()
    with torch.npu.graph(graph):
        event.wait()
        if resets:
            event.reset()
        y = x + 1

    def produce(value):
        with torch.npu.stream(side):
            torch.npu._sleep(20_000_000)
            x.fill_(value)
            event.record()

    for value in (5, 7):
        graph.replay()
        done = torch.npu.current_stream().record_event()
        follower.wait_event(done)
        assert not (done.query() or torch.npu.current_stream().query() or follower.query())
        producer = threading.Timer(0.02, produce, [value])
        producer.start()
        assert y.tolist() == [value + 1] * 2
        producer.join(), follower.synchronize()
        assert done.query()


def test_a_branch_may_span_an_external_event():
    x, event, side = torch.ones(2, device="npu"), torch.npu.ExternalEvent(), torch.npu.Stream()
    graph, reader = torch.npu.NPUGraph(), torch.npu.Stream()
    with torch.npu.graph(graph):
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            doubled = x * 2
        ready = side.record_event()
        event.record()
        ready.wait()
        y = doubled + 1
    event.wait(reader)
    assert not reader.query()
    graph.replay()
    reader.synchronize()
    assert y.tolist() == [3, 3]


def test_updates_are_checked_and_a_bad_one_changes_nothing():
    x, graph, side = torch.ones(2, device="npu"), torch.npu.NPUGraph(), torch.npu.Stream()
    with torch.npu.graph(graph):
        handle, y = in_group(lambda: (x * 2).add_(1))
    with updating(side, handle):
        (x * 3).add_(4)
    with pytest.raises(RuntimeError, match="no such call"), updating(side, handle):
        x.sin()
    with pytest.raises(RuntimeError, match="as many calls"), updating(side, handle):
        x * 5
    graph.replay()
    assert y.tolist() == [7, 7]

    for call in (torch.npu.graph_task_group_begin, torch.npu.graph_task_update_end):
        with pytest.raises(RuntimeError, match="the stream"):
            call(side)
    with pytest.raises(TypeError, match="handle"):
        torch.npu.graph_task_update_begin(side, None)
    capturing = torch.npu.graph(torch.npu.NPUGraph(), stream=side)
    with pytest.raises(RuntimeError, match="inside a task group"), capturing:
        torch.npu.graph_task_group_begin(side)
    with torch.npu.stream(side):
        assert (x + 1).tolist() == [2, 2]


def test_an_update_that_would_be_dropped_is_refused_and_changes_nothing():
    decode, graph = Decode(), torch.npu.NPUGraph()
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        outs = decode.score_v2([20, 7]), decode.paged([20, 7])
    on_cpu = torch.tensor([3, 3], dtype=torch.int32)
    for inputs in (
        [{"actual_seq_lengths_kv": [3, 3]}],
        [{"actual_seq_kvlen": [3, 3], "context_len": on_cpu}],
        [{"context_lens": on_cpu}, {"context_lens": on_cpu}],
    ):
        with pytest.raises(RuntimeError, match=r"would drop .*actual_seq_kvlen.*graph-update-key"):
            graph.update(inputs)
    graph.update([{}])
    graph.replay()
    for out in outs:
        decode.check(out, [20, 7])


@pytest.mark.parametrize("with_another", [False, True])
def test_lengths_of_an_operator_without_a_handler_are_refused(with_another):
    q, k, v = (torch.randn(2, n, 64).half().npu() for n in (1, 32, 32))
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        torch_npu.npu_incre_flash_attention(q, k, v, actual_seq_lengths=[1, 1])
        if with_another:
            torch_npu.npu_fused_infer_attention_score(q, k, v)
    with pytest.raises(RuntimeError, match=r"npu_incre_flash_attention.* has no handler"):
        graph.update([{"actual_seq_lengths": [1, 1]}])


def test_an_update_takes_the_values_of_its_moment():
    decode, graph = Decode(), torch.npu.NPUGraph()
    as_list, on_cpu = [20, 7], torch.ones(2, dtype=torch.int32)
    out = torch.empty_like(decode.query)
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        score = decode.score([1, 1])
        torch_npu._npu_paged_attention(
            decode.query, decode.key, decode.value, HEADS, HEADS, 0.2, decode.table, on_cpu, out
        )
    on_cpu.copy_(torch.tensor(as_list))
    graph.update([{"actual_seq_lengths_kv": as_list, "context_lens": on_cpu}])
    as_list[0] = on_cpu[0] = 1
    graph.update([{}])
    graph.replay()
    decode.check(score, [20, 7]), decode.check(out, [20, 7])


def test_a_task_group_loses_neither_copies_nor_the_work_of_other_streams():
    x, graph, side = torch.ones(2, device="npu"), torch.npu.NPUGraph(), torch.npu.Stream()
    source, target = torch.zeros(2).pin_memory(), torch.zeros(2).pin_memory()

    def work():
        x.copy_(source, non_blocking=True)
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            target.copy_(x * 2, non_blocking=True)
            other = x.to("cpu", non_blocking=True)
        torch.npu.current_stream().wait_stream(side)
        return other

    with torch.npu.graph(graph):
        handle, other = in_group(work)
    source.fill_(3)
    graph.replay(), torch.npu.synchronize()
    assert (target.tolist(), other.tolist()) == ([6, 6], [3, 3])
    with updating(side, handle):
        x.fill_(5)
        with pytest.raises(RuntimeError, match="graph_task_update_end is due"):
            graph.replay()
    graph.replay(), torch.npu.synchronize()
    assert (target.tolist(), other.tolist()) == ([10, 10], [5, 5])
