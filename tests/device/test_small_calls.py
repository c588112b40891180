"""Public calls that are too small for a file of their own."""

import pytest
import torch

import torch_npu
from support import held_back, host_only
from torch_npu.distributed.run import parse_args


def test_a_stream_context_restores_the_stream_and_the_device():
    outer, stream = torch.npu.current_stream(), torch.npu.SyncLaunchStream(device=1)
    with torch.npu.StreamContext(stream):
        assert (torch.npu.current_stream(), torch.npu.current_device()) == (stream, 1)
        x = torch.ones(2, device="npu") + 1
        with torch.npu.StreamContext(None):
            assert torch.npu.current_stream() == stream
    assert (torch.npu.current_stream(), torch.npu.current_device()) == (outer, 0)
    stream.synchronize()
    assert x.tolist() == [2, 2]


def test_the_autocast_dtype():
    assert not torch.npu.amp.common.amp_definitely_not_available()
    x = torch.ones(2, 2, device="npu")
    with torch.autocast("npu", torch.float16):
        torch.npu.set_autocast_dtype(torch.bfloat16)
        assert (x @ x).dtype == torch.bfloat16


def test_seeding_every_device():
    torch.npu.manual_seed_all(7)
    first, second = (torch.rand(4, device=device).cpu() for device in ("npu:0", "npu:1"))
    torch.npu.manual_seed(7)
    assert first.equal(second) and first.equal(torch.rand(4, device="npu").cpu())


def test_the_deterministic_level():
    for level in (1, 0):
        with pytest.warns(UserWarning, match="use_deterministic_algorithms"):
            torch.npu.set_deterministic_level(level)
        assert torch.are_deterministic_algorithms_enabled() == bool(level)


def test_nested_memory_statistics():
    def allocated():
        return torch.npu.memory.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["current"]

    torch.npu.init()
    before, x = allocated(), torch.empty(4096, dtype=torch.uint8, device="npu")
    assert allocated() == torch.npu.memory_allocated() >= before + x.nbytes
    assert torch.npu.get_allocator_backend() == "native"


def test_resetting_the_totals_of_pinned_memory():
    pinned = torch.empty(1 << 23, dtype=torch.uint8, pin_memory=True)
    assert torch.npu.host_memory_stats_as_nested_dict()["active_bytes"]["allocated"] >= len(pinned)
    torch.npu.memory.reset_accumulated_host_memory_stats()
    active = torch.npu.host_memory_stats_as_nested_dict()["active_bytes"]
    assert active["allocated"] == 0 and active["current"] >= len(pinned)


def test_the_launchers_options():
    options = parse_args(["--nproc-per-node=3", "--enable_tiered_parallel_tcpstore=TRUE", "a.py"])
    assert (options.nproc_per_node, options.training_script) == ("3", "a.py")
    assert options.enable_tiered_parallel_tcpstore == "true"


def test_the_gradient_of_the_cross_entropy_by_itself():
    x, target = torch.randn(4, 6, requires_grad=True), torch.tensor([0, 5, -100, 2])
    (torch.nn.functional.cross_entropy(x, target, label_smoothing=0.1) * 3).backward()
    arguments = torch.full((1,), 3.0), x.detach().log_softmax(1), target
    grad = torch_npu.npu_cross_entropy_loss_backward(
        *(argument.npu() for argument in arguments), label_smoothing=0.1
    )
    torch.testing.assert_close(grad.cpu(), x.grad)


@host_only  # CUDA opens a handle in another process only.
def test_a_rebuilt_event_follows_the_original():
    event = torch.npu.Event(interprocess=True)
    event.record()
    rebuilt = torch_npu.multiprocessing.reductions.rebuild_npu_event(
        event.device, event.ipc_handle()
    )
    with held_back():
        event.record()
        assert not rebuilt.query()
    assert rebuilt.query()
