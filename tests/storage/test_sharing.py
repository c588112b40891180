import ctypes
import pickle
import tempfile
import threading
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch

import torch_npu
from support import held_back, host_only, run_process, run_python


def test_two_processes_share_tensors_and_an_event():
    assert run_process(Path(__file__).with_name("sharing_program.py")).stdout.strip() == "done"


def test_the_reducer_has_cudas_arguments_and_comes_back_to_the_same_storage():
    x = torch.arange(6, device="npu:1")[2:]
    rebuild, arguments = pickle.loads(
        pickle.dumps(torch.multiprocessing.reductions.reduce_tensor(x))
    )
    assert rebuild is torch_npu.multiprocessing.reductions.rebuild_npu_tensor
    assert (len(arguments), arguments[3], arguments[6], arguments[8]) == (15, 2, 1, 48)
    rebuild(*arguments).neg_()
    assert x.tolist() == [-2, -3, -4, -5]


def test_a_sent_tensor_can_still_grow():
    x = torch.arange(3, device="npu")
    pickle.loads(ForkingPickler.dumps(x))
    assert pickle.loads(ForkingPickler.dumps(x.resize_(5000)))[:3].tolist() == [0, 1, 2]


def through_a_queue(tensor, meanwhile=lambda: None):
    queue = torch.multiprocessing.get_context("spawn").Queue()
    queue.put(tensor)
    meanwhile()
    return queue.get(timeout=60)


@pytest.mark.parametrize("on_side_stream", [False, True])
@pytest.mark.parametrize("size", [1 << 10, 1 << 22])
def test_writes_to_it_and_its_neighbours_are_kept_while_a_queue_sends(size, on_side_stream):
    with torch.npu.stream(torch.npu.Stream() if on_side_stream else None):
        for _ in range(3):
            torch.npu.empty_cache()
            tensors = [torch.zeros(size, device="npu"), torch.zeros(7, device="npu")]
            received = through_a_queue(
                tensors[0], lambda tensors=tensors: [x.add_(1) for x in tensors * 30]
            )
            assert [x.unique().tolist() for x in (*tensors, received)] == [[30]] * 3


def test_writes_from_another_device_and_thread_are_kept():
    done, counts = threading.Event(), []
    total = torch.zeros(3 << 20, device="npu")

    def add():
        count = 0
        while not done.is_set():
            total.copy_(total.to("npu:1").add_(1))
            count += 1
        counts.append(count)

    (thread := threading.Thread(target=add)).start()
    through_a_queue(total)
    done.set()
    thread.join()
    assert total.unique().tolist() == counts


def test_what_holds_its_address_still_reaches_it():
    x = torch.zeros(1000, device="npu")
    address, exported, weak = x.data_ptr(), torch.from_dlpack(x), torch_npu._C._weak_ref_tensor(x)
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        x.add_(1)
    received = through_a_queue(x)
    graph.replay()
    exported.add_(10)
    weak.add_(100)
    assert x.data_ptr() == address
    assert x.unique().tolist() == received.unique().tolist() == [111]


@host_only
def test_a_block_is_reused_only_after_its_receivers_have_dropped_it():
    def active_bytes():
        torch.npu.ipc_collect()
        return torch.npu.memory_stats()["active_bytes.all.current"]

    before = active_bytes()
    x = torch.full((1000,), 7, dtype=torch.int32, device="npu")
    address, messages = x.data_ptr(), [ForkingPickler.dumps(x) for _ in range(2)]
    del x
    for message in messages:
        assert active_bytes() > before
        received = pickle.loads(message).add_(1)
        assert active_bytes() > before
        assert received[0].item() == ctypes.c_int32.from_address(address).value > 7
        del received
    assert active_bytes() == before
    with pytest.raises(RuntimeError, match="after its sender has freed it"):
        pickle.loads(messages[0])


@host_only
def test_a_forked_child_does_not_write_into_its_parents_shared_memory():
    code = """
        import os
        x = torch.zeros(8, device="npu")
        torch.multiprocessing.reductions.reduce_tensor(x)
        if (child := os.fork()) == 0:
            os._exit(int(x.add_(1).sum()))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), x.sum().item())
    """
    assert run_python(code, ANYNPU_RULES="off").stdout == "8 0.0\n"


def test_an_error_that_keeps_a_queue_from_sending_reaches_the_program():
    x, index = torch.ones(3, device="npu"), torch.tensor([9], device="npu")
    with torch.npu.stream(torch.npu.Stream()):
        y = x.gather(0, index)
    queue = torch.multiprocessing.get_context("spawn").Queue()
    queue.put(y)
    queue.put("next")
    assert queue.get(timeout=60) == "next"
    with pytest.raises(RuntimeError, match=r"not sent.*index 9"):
        x.sum().item()


def test_what_cannot_be_sent():
    x = torch.ones(2, device="npu", requires_grad=True)
    part = torch.ones(2, device="npu")
    torch_npu.utils.npu_combine_tensors([part])
    for value, message in [
        (x * 2, "non-leaf"),
        (x.untyped_storage(), "npu storage"),
        (part, "Send a clone"),
        (torch.from_dlpack(x.detach()), "Send a clone"),
        (torch.ones(2, dtype=torch.complex64, device="npu").conj(), "resolve_conj"),
        (torch.npu.Event(), "interprocess=True"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            ForkingPickler.dumps(value)


def test_an_interprocess_event_orders_streams():
    event, x = torch.npu.Event(interprocess=True), torch.zeros(1, device="npu")
    x.add_(0).mul_(1)  # Loads the kernels.
    with held_back():
        x += 1
        event.record()
        assert not event.query()
        with torch.npu.stream(other := torch.npu.Stream()):
            event.wait()
            x *= 5
    other.synchronize()
    assert event.query() and x.item() == 5 and len(event.ipc_handle()) == 64


def test_event_refusals():
    with pytest.raises(RuntimeError, match="enable_timing"):
        torch.npu.Event(enable_timing=True, interprocess=True)
    with pytest.raises(RuntimeError, match="64 bytes, got 3"):
        torch.npu.Event.from_ipc_handle(0, b"abc")


@host_only
def test_a_handle_ends_with_its_event():
    stale = torch.npu.Event(interprocess=True).ipc_handle()
    for reuse in (lambda: None, lambda: torch.npu.Event(interprocess=True), tempfile.TemporaryFile):
        _holder = reuse()
        with pytest.raises(RuntimeError, match="names no interprocess event"):
            torch.npu.Event.from_ipc_handle(0, stale)
