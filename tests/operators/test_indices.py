"""An index that is out of range raises by the next wait, however busy the stream is."""

import contextlib
import re

import pytest
import torch

from operators.sweep import assert_same, computes, each_example, outcome

pytestmark = pytest.mark.filterwarnings("ignore")


def indices_of(example):
    return [
        name
        for name, value in example.on_cpu().items()
        if torch.is_tensor(value)
        and value.dtype in (torch.int32, torch.int64)
        and not hasattr(value, "is_data")
    ]


@pytest.mark.parametrize("value", [100_000, -100_000])
@pytest.mark.parametrize("busy", [False, True], ids=["idle", "busy"])
@each_example(lambda example: computes(example) and indices_of(example))
def test_the_error_names_the_operator_and_the_value(example, busy, value):
    record = example.record
    expected = outcome(record, example.on("npu"))
    for name in indices_of(example):
        arguments = example.on("npu")
        arguments[name][(0,) * arguments[name].dim()] = value
        torch.npu.synchronize()
        with torch.npu.stream(torch.npu.Stream()) if busy else contextlib.nullcontext():
            if busy:
                torch.npu._sleep(2_000_000)
            with pytest.raises(RuntimeError) as raised:
                record.op(**arguments)
                torch.npu.current_stream().synchronize()
        message = str(raised.value)
        assert record.name.partition("::")[2].lstrip("_") in message
        # An offset counts tokens, and is reported as the block that they lead to.
        assert re.search(rf" ({value}|column {value // 16})\b", message), (name, message)
        torch.npu.synchronize()
    assert_same(outcome(record, example.on("npu")), expected)


def test_a_token_with_more_experts_than_rows_is_refused():
    routing = torch.tensor([[1, 1, 1], [1, 0, 0]], dtype=torch.bool).npu()
    for rows in (4, 1):
        with pytest.raises(RuntimeError, match=rf"more than the {rows // 2} experts .* got [13]"):
            torch.ops.npu.npu_moe_token_permute_with_routing_map(
                torch.ones(2, 1).npu(), routing, num_out_tokens=rows
            )
            torch.npu.synchronize()


def test_a_replay_reports_what_it_finds():
    table, rows = torch.zeros(4, 2).npu(), torch.tensor([[1]]).npu()
    updates, graph = torch.ones(1, 2).npu(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        torch.ops.npu.npu_scatter_nd_update_(table, rows, updates)
    for row in (9, 7):
        rows.fill_(row)
        with pytest.raises(RuntimeError, match=rf"npu_scatter_nd_update_: .* got {row}"):
            graph.replay()
            torch.npu.synchronize()
    assert not table.any()
