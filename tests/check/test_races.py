"""Streams against streams, and frees."""

import inspect
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_npu
from torch_npu import _watch


def line():
    return inspect.currentframe().f_back.f_lineno


def ready(*shape):
    x = torch.zeros(*shape, device="npu")
    torch.npu.synchronize()
    return x


def test_a_race_names_both_lines_and_the_fix(found):
    side = torch.npu.Stream()
    x, first = torch.ones(8, device="npu"), line()
    with torch.npu.stream(side):
        _, second = x * x, line()
    assert found.ids() == ["stream-race"] and found.lines() == [first, second]
    assert [one["what"] for one in found[0]["evidence"]] == [
        "written by aten::fill_ on default_stream",
        "read by aten::mul on stream_1",
    ]
    assert found[0]["evidence"][1]["frames"][0]["file"] == __file__
    assert "stream_1.wait_stream(default_stream)" in found[0]["remedy"]
    torch.npu.synchronize()


def poll(waitable):
    while not waitable.query():
        pass


ORDERINGS = {
    "wait_stream": lambda a, b, x: b.wait_stream(a),
    "wait_event": lambda a, b, x: b.wait_event(a.record_event()),
    "stream": lambda a, b, x: a.synchronize(),
    "event": lambda a, b, x: a.record_event().synchronize(),
    "device": lambda a, b, x: torch.npu.synchronize(),
    "accelerator": lambda a, b, x: torch.accelerator.synchronize(),
    "stream query": lambda a, b, x: poll(a),
    "event query": lambda a, b, x: poll(a.record_event()),
    "item": lambda a, b, x: x[0].item(),
    "download": lambda a, b, x: x.cpu(),
    "upload": lambda a, b, x: torch.ones(1).npu(),
    "nonzero": lambda a, b, x: x.nonzero(),
    "mask": lambda a, b, x: x[x > 0],
}
NO_ORDERINGS = {
    "wrong way": lambda a, b, x: a.wait_stream(b),
    "other stream": lambda a, b, x: b.synchronize(),
    "other device": lambda a, b, x: torch.npu.synchronize(1),
    "record_stream": lambda a, b, x: x.record_stream(b),
    "unrecorded event": lambda a, b, x: b.wait_event(torch.npu.Event()),
    "the host engine's own wait": lambda a, b, x: torch.rand(1, device="npu"),
    "staged upload": lambda a, b, x: torch.ones(1).to("npu", non_blocking=True),
    "download that the engine waits for": lambda a, b, x: torch.empty(16, pin_memory=True)[
        ::2
    ].copy_(x, non_blocking=True),
}


@pytest.mark.parametrize("name", [*ORDERINGS, *NO_ORDERINGS])
def test_what_orders_two_streams(found, name):
    a, b, x = torch.npu.Stream(), torch.npu.Stream(), ready(8)
    with torch.npu.stream(a):
        x.add_(1)
        {**ORDERINGS, **NO_ORDERINGS}[name](a, b, x)
    with torch.npu.stream(b):
        x.sum()
    torch.npu.synchronize()
    assert found.ids() == ([] if name in ORDERINGS else ["stream-race"])


def rows(*indices):
    index = torch.tensor(indices)
    return lambda x: x.index_fill_(0, index.to("npu", non_blocking=True), 1)


@pytest.mark.parametrize(
    ("first", "second", "races"),
    [
        (lambda x: x[:4].add_(1), lambda x: x[4:].add_(1), False),
        (lambda x: x[:5].add_(1), lambda x: x[4:].add_(1), True),
        (lambda x: x[:, :3].add_(1), lambda x: x[:, 3:].add_(1), False),
        (lambda x: x[::2].add_(1), lambda x: x[1::2].add_(1), False),
        (lambda x: x.diagonal().add_(1), lambda x: x.diagonal(1).add_(1), False),
        (lambda x: x[:, 2].add_(1), lambda x: x[5].sum(), True),
        (lambda x: x.sum(), lambda x: x.sum(), False),
        (lambda x: x.sum(), lambda x: x.zero_(), True),
        (lambda x: x.add_(1), lambda x: (x.T, x[0], x.view(-1), torch.empty_like(x)), False),
        (lambda x: x.add_(1), lambda x: torch.cat([x[0], x[1]]), True),
        (lambda x: torch._foreach_add_([x[0], x[1]], 1), lambda x: x[1].clone(), True),
        (lambda x: torch.add(x[0], 1, out=x[1]), lambda x: x[1].clone(), True),
        (lambda x: x.add_(1), torch_npu.npu_swiglu, True),
        (lambda x: [row.add_(1) for row in x], lambda x: x[0].sum(), True),
        (rows(0, 2), rows(1, 3), False),
        (rows(0, 2), lambda x: x[1].sum(), False),
        (rows(0, 2), lambda x: x.sum(), True),
    ],
)
def test_only_common_bytes_race(found, first, second, races):
    x = ready(8, 8)
    for work in (first, second):
        with torch.npu.stream(torch.npu.Stream()):
            work(x)
    torch.npu.synchronize()
    assert found.ids() == ["stream-race"] * races


def test_results_of_our_own_operators_and_their_caches_are_writes(found):
    cache, keys = ready(2, 2, 4, 1, 16).half(), ready(1, 1, 16).half()
    slots, x = torch.zeros(1, dtype=torch.int32, device="npu"), ready(4, 8)
    with torch.npu.stream(torch.npu.Stream()):
        y = torch_npu.npu_swiglu(x)
        torch_npu._npu_reshape_and_cache(keys, keys, cache[0], cache[1], slots)
    y.sum(), cache[0].sum()
    torch.npu.synchronize()
    assert found.ids() == ["stream-race"] * 2


def test_attention_reads_its_inputs_and_writes_its_statistics(found):
    query, key = (ready(1, 2, 8, 64).half() for _ in "qk")
    torch.npu.synchronize()
    with torch.npu.stream(torch.npu.Stream()):
        maxima = torch_npu.npu_fusion_attention(query, key, key, 2, "BNSD")[1]
    key.zero_(), maxima.sum()
    torch.npu.synchronize()
    assert found.ids() == ["stream-race"] * 2


def test_a_copy_between_devices_orders_their_current_streams(found):
    y = (torch.ones(8, device="npu:0") + 1).to("npu:1") * 2
    assert not found
    with torch.npu.stream(torch.npu.Stream(1)):
        y.sum()
    torch.npu.synchronize(1)
    assert found.ids() == ["stream-race"]


def test_backward_is_at_the_line_that_started_it(found):
    weight = torch.ones(8, device="npu", requires_grad=True)
    loss = (weight * weight).sum()
    _, first = loss.backward(), line()
    with torch.npu.stream(torch.npu.Stream()):
        _, second = weight.grad.sum(), line()
    torch.npu.synchronize()
    assert found.lines() == [first, second]


def test_backward_through_several_streams_is_clean(found):
    weight, side = torch.ones(8, device="npu", requires_grad=True), torch.npu.Stream()
    for _ in range(3):
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            hidden = (weight * 2).exp()
        torch.npu.current_stream().wait_stream(side)
        (hidden * weight).sum().backward()
        weight.grad.mul_(0.5)
    torch.npu.synchronize()
    assert not found


def test_other_threads_are_seen(found):
    x = torch.ones(8, device="npu")

    def work():
        with torch.npu.stream(torch.npu.Stream()):
            x.add_(1)

    thread = threading.Thread(target=work)
    thread.start(), thread.join(), torch.npu.synchronize()
    assert found.ids() == ["stream-race"]


@pytest.mark.parametrize(
    ("protect", "safe"),
    [
        (lambda x, side: None, False),
        (lambda x, side: x.record_stream(torch.npu.Stream()), False),
        (lambda x, side: x[2:].record_stream(side), True),
        (lambda x, side: (x.record_stream(side), torch_npu.erase_stream(x, side)), False),
        (lambda x, side: torch.npu.current_stream().wait_stream(side), True),
        (lambda x, side: side.synchronize(), True),
    ],
)
@pytest.mark.parametrize("by_resizing", [False, True])
def test_a_free_needs_record_stream_or_a_wait(found, protect, safe, by_resizing):
    x, side = ready(8), torch.npu.Stream()
    with torch.npu.stream(side):
        _, used = x + 1, line()
    protect(x, side)
    x, freed = x.untyped_storage().resize_(0) if by_resizing else None, line()
    assert found.ids() == ([] if safe else ["missing-record-stream"])
    if not safe:
        assert found.lines() == [used, freed] and "record_stream(stream_1)" in found[0]["remedy"]


@pytest.mark.parametrize("waits", [False, True])
def test_a_prefetching_stream_may_wait_after_the_free(found, waits):
    side, main = torch.npu.Stream(), torch.npu.current_stream()
    for _ in range(2):
        if waits:
            side.wait_stream(main)
        with torch.npu.stream(side):
            batch = torch.ones(8, device="npu")
        main.wait_stream(side)
        batch.sum()
        del batch
    assert found.ids() == ([] if waits else ["missing-record-stream"])


slices = st.builds(slice, st.integers(0, 3), st.integers(4, 6), st.integers(1, 3))
lanes = st.integers(0, 2)
steps = st.one_of(
    st.tuples(st.sampled_from(["read", "write"]), lanes, st.tuples(slices, slices)),
    st.tuples(st.sampled_from(["record", "wait", "sync event"]), lanes, st.integers(0, 1)),
    st.tuples(st.just("sync stream"), lanes, st.none()),
)


@given(st.lists(steps, min_size=5, max_size=30))
def test_random_programs_against_sets_of_predecessors(program):
    x, numbers = ready(6, 6), torch.arange(36).view(6, 6)
    streams = [torch.npu.default_stream(), torch.npu.Stream(), torch.npu.Stream()]
    events = [torch.npu.Event(), torch.npu.Event()]
    on_lane, on_event, on_host, accesses = [set(), set(), set()], [set(), set()], set(), []
    found = []
    _watch.start(found.append, collects=True)
    try:
        for kind, lane, argument in program:
            races = False
            if kind == "record":
                events[argument].record(streams[lane])
                on_event[argument] = set(on_lane[lane])
            elif kind == "wait":
                streams[lane].wait_event(events[argument])
                on_lane[lane] |= on_event[argument]
            elif kind == "sync event":
                events[argument].synchronize()
                on_host |= on_event[argument]
            elif kind == "sync stream":
                streams[lane].synchronize()
                on_host |= on_lane[lane]
            else:
                with torch.npu.stream(streams[lane]):
                    x[argument].sum() if kind == "read" else x[argument].fill_(1)
                elements = set(numbers[argument].flatten().tolist())
                races = any(
                    index not in on_lane[lane] | on_host
                    and "write" in (kind, was)
                    and elements & at
                    for index, (was, at) in enumerate(accesses)
                )
                on_lane[lane].add(len(accesses))
                accesses.append((kind, elements))
            assert len(found) == races
            found.clear()
    finally:
        _watch.stop(found.append)
        torch.npu.synchronize()
