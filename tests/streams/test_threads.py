"""Work that several threads launch on one stream runs one piece after another."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_npu

THREADS, STEPS, SIZE = 4, 40, 1 << 18


def run_threads(work, stream):
    start = threading.Barrier(THREADS)

    def run(number):
        with torch.npu.stream(stream):
            start.wait()
            for _ in range(STEPS):
                work(number)

    torch.npu.synchronize()
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(run, range(THREADS)))
    torch.npu.synchronize()


@pytest.fixture(params=["default", "side"])
def stream(request):
    return torch.npu.Stream() if request.param == "side" else None


ADDITIONS = {
    "unboxed": lambda x, ones, _: x.add_(ones),
    "boxed": lambda x, ones, _: x.addcmul_(ones, ones),
    "never queued": lambda x, _, __: torch._foreach_add_([x], 1),
    "out": lambda x, ones, _: torch.add(x, ones, out=x),
    "indexed": lambda x, ones, index: x.index_add_(0, index, ones),
}


@pytest.mark.parametrize("way", [*ADDITIONS, "mixed"])
def test_no_update_is_lost(way, stream):
    x, ones, index = torch.zeros(SIZE).npu(), torch.ones(SIZE).npu(), torch.arange(SIZE).npu()
    ways = list(ADDITIONS.values()) if way == "mixed" else [ADDITIONS[way]] * THREADS
    run_threads(lambda number: ways[number](x, ones, index), stream)
    assert x.unique().tolist() == [THREADS * STEPS]


@pytest.mark.parametrize("read", [torch.clone, torch.Tensor.cpu, torch_npu.fast_gelu])
def test_no_copy_or_kernel_sees_half_of_another(read, stream):
    x, torn = torch.zeros(SIZE).npu(), []
    sources = [torch.full((SIZE,), 8.0), torch.full((SIZE,), 16.0).npu()]

    def work(number):
        if number < 2:
            x.copy_(sources[number])
        else:
            least, most = read(x).aminmax()
            torn.append(abs(most.item() - least.item()) > 1)

    run_threads(work, stream)
    assert not any(torn)


def test_replays_of_graphs_take_turns_too(stream):
    x, graphs = torch.zeros(SIZE).npu(), [torch.npu.NPUGraph() for _ in range(2)]
    for graph in graphs:
        with torch.npu.graph(graph):
            x.add_(1)
    run_threads(lambda number: graphs[number].replay() if number < 2 else x.add_(1), stream)
    assert x.unique().tolist() == [THREADS * STEPS]


def test_compiled_code_takes_turns_too(stream):
    x, add = torch.zeros(SIZE).npu(), torch.compile(lambda x: x.add_(1), backend="inductor")
    add(x)
    run_threads(lambda number: add(x) if number < 2 else x.add_(1), stream)
    assert x.unique().tolist() == [THREADS * STEPS + 1]
