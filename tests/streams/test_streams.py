import signal
import subprocess
import sys
import time

import pytest
import torch

from support import ENGINE, LONG_SLEEP, held_back, host_only, run_python

MILLISECOND = 1_000_000


def test_identity_and_contexts():
    default, stream, urgent = (
        torch.npu.current_stream(),
        torch.npu.Stream(1),
        torch.npu.Stream(priority=-1),
    )
    assert default == torch.npu.default_stream() != stream
    assert (default.stream_id, stream.stream_id >> 5, urgent.stream_id >> 5) == (0, 3, 4)
    assert len({torch.npu.Stream().npu_stream for _ in range(70)}) == 32
    with torch.npu.stream(stream):
        assert (torch.npu.current_device(), torch.npu.current_stream()) == (1, stream)
        assert torch.accelerator.current_stream().stream_id == stream.stream_id
        with torch.npu.stream(None), torch.npu.stream(urgent):
            assert torch.npu.current_stream() == urgent
    assert (torch.npu.current_device(), torch.npu.current_stream()) == (0, default)
    assert torch.npu.current_stream(1) == torch.npu.default_stream(1)
    with pytest.raises(RuntimeError, match="no priority"):
        stream.priority  # noqa: B018


def test_an_external_stream_is_the_same_queue():
    stream = torch.npu.Stream(1)
    external = torch.npu.ExternalStream(stream.npu_stream)
    assert (external.device, external.npu_stream) == (stream.device, stream.npu_stream)
    with held_back(external):
        assert not stream.query()
    with pytest.raises(RuntimeError, match="not the handle of a live npu stream"):
        torch.npu.ExternalStream(0x1234)


def test_operators_do_not_wait_for_their_stream():
    def program():
        y = (x @ x + torch.ones(8, 8, device="npu")).mul_(scale).softmax(1)
        return torch.cat([y[index], y.T.contiguous()]).sum(0).sort().values

    x, scale, index = torch.rand(8, 8, device="npu"), torch.tensor(2.0), torch.tensor([3, 1]).npu()
    expected = program()
    with held_back():
        result = program()
        scale.fill_(100)  # The call took the value that it had.
    torch.testing.assert_close(result, expected)


def test_an_event_is_pending_behind_another_streams_matrix_products():
    def launch(products):
        with torch.npu.stream(producer):
            product = x
            for _ in range(products):
                product = product @ x
        consumer.wait_stream(producer)
        with torch.npu.stream(consumer):
            return product + 1, consumer.record_event()

    x = torch.eye(2048 if ENGINE == "cuda" else 768, device="npu")
    producer, consumer = torch.npu.Stream(), torch.npu.Stream()
    torch.npu.synchronize()
    launch(2)[1].synchronize()
    result, done = launch(200 if ENGINE == "cuda" else 20)
    assert not done.query()
    done.synchronize()
    assert producer.query()
    assert result.equal(x + 1)


def test_unordered_streams_really_race():
    x = torch.zeros(1, device="npu")
    x.add_(0).item()
    with held_back():
        x.add_(1)
        with torch.npu.stream(torch.npu.Stream()):
            assert x.item() == 0
    assert x.item() == 1


def test_the_default_stream_can_be_delayed():
    x = torch.ones(4, device="npu") * 1
    with held_back(torch.npu.default_stream()):
        y = x * 3
        assert torch.npu.utilization() == 100
    assert y.tolist() == [3] * 4
    with pytest.raises(RuntimeError, match="must be positive"):
        torch.npu._sleep(0)


@pytest.mark.parametrize("api", [torch.npu, torch], ids=["npu", "generic"])
def test_events_order_and_time_work(api):
    first, second = api.Stream(), api.Stream()
    start, end = api.Event(enable_timing=True), api.Event(enable_timing=True)
    assert end.query()
    x = torch.zeros(1, device="npu").add_(0).mul_(2)
    torch.accelerator.synchronize()
    with first:
        start.record()
        torch.npu._sleep(LONG_SLEEP)
        x.add_(1)
        end.record()
    with pytest.raises(RuntimeError, match="completed"):
        start.elapsed_time(end)
    second.wait_event(end)
    with second:
        assert x.mul_(2).item() == 2
    assert start.elapsed_time(end) >= 0.99 * LONG_SLEEP / MILLISECOND


def test_recording_again_does_not_release_an_earlier_wait():
    event, waiting = torch.npu.Event(), torch.npu.Stream()
    with held_back():
        event.record()
        event.wait(waiting)
        event.record(torch.npu.Stream())
        event.synchronize()
        assert not waiting.query()


def test_recorded_time():
    start, end = (torch.npu.Event(enable_timing=True) for _ in range(2))
    start.record()
    torch.npu._sleep(20 * MILLISECOND)
    end.record()
    end.synchronize()
    elapsed = (end.recorded_time() - start.recorded_time()) / MILLISECOND
    assert elapsed == pytest.approx(start.elapsed_time(end), abs=0.5)


def test_backward_runs_on_the_forwards_stream():
    x, stream, seen = torch.ones(3, device="npu", requires_grad=True), torch.npu.Stream(), []
    stream.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(stream):
        y = x * 5
        y.register_hook(
            lambda _: (seen.append(torch.npu.current_stream()), torch.npu._sleep(50 * MILLISECOND))[
                1
            ]
        )
    torch.npu.current_stream().wait_stream(stream)
    y.sum().backward()
    assert (seen, x.grad.tolist()) == ([stream], [5, 5, 5])


def test_recorded_memory_is_not_reused_while_the_stream_is_busy():
    tensor = torch.empty(300_000, device="npu")
    address = tensor.data_ptr()
    with held_back() as stream, torch.npu.stream(torch.npu.default_stream()):
        tensor.record_stream(stream)
        del tensor
        assert address not in {
            t.data_ptr() for t in [torch.empty(300_000, device="npu") for _ in range(4)]
        }


@host_only
def test_a_stream_whose_handle_is_known_keeps_freed_memory_from_other_streams():
    with held_back() as stream:
        assert stream.npu_stream
        address = torch.empty(300_000, device="npu").data_ptr()
        with torch.npu.stream(torch.npu.default_stream()):
            assert torch.empty(300_000, device="npu").data_ptr() != address


SYNCHRONISING = [
    lambda x: x[0].item(),
    lambda x: x.cpu(),
    lambda x: x.nonzero(),
    lambda x: x.copy_(torch.ones(2)),
    lambda x: torch.npu.current_stream().synchronize(),
]


@pytest.mark.parametrize("call", SYNCHRONISING)
def test_sync_debug_mode(call):
    x = torch.ones(2, device="npu")
    try:
        torch.npu.set_sync_debug_mode("error")
        (x + 1).to("cpu", non_blocking=True)
        with pytest.raises(RuntimeError, match="called a synchronizing"):
            call(x)
        torch.npu.set_sync_debug_mode(1)
        with pytest.warns(UserWarning, match="called a synchronizing"):
            call(x)
        assert torch.npu.get_sync_debug_mode() == 1
    finally:
        torch.npu.set_sync_debug_mode("default")


def test_launch_blocking():
    code = """
        with torch.npu.stream(stream := torch.npu.Stream()):
            torch.npu._sleep(100_000_000)
            assert stream.query()
            x = torch.ones(900, 900, device="npu")
            x @ x
            assert stream.query()
    """
    run_python(code, ASCEND_LAUNCH_BLOCKING=1)


@host_only
def test_a_fast_producer_is_slowed():
    x = torch.zeros(1, device="npu")
    with torch.npu.stream(stream := torch.npu.Stream()):
        torch.npu._sleep(300 * MILLISECOND)
        awake = stream.record_event()
        for _ in range(1100):
            x.add_(1)
        assert awake.query()
        assert x.item() == 1100


@host_only
def test_dropped_outputs_do_not_pile_up_behind_a_busy_stream():
    x = torch.empty(32 << 20, dtype=torch.uint8, device="npu")
    torch.npu.empty_cache()
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_reserved()
    with torch.npu.stream(torch.npu.Stream()):
        torch.npu._sleep(300 * MILLISECOND)
        for _ in range(40):
            x + 1
    torch.npu.synchronize()
    assert torch.npu.max_memory_reserved() - before < 16 * x.nbytes


def test_ctrl_c_interrupts_a_wait():
    code = """if True:
        import os, torch, torch_npu
        x = torch.ones(1, device="npu")
        torch.npu._sleep(200 * 10**9)
        event = torch.npu.current_stream().record_event()
        for wait in (torch.npu.synchronize, event.synchronize, x.item, x.cpu):
            try:
                print("waiting", flush=True)
                wait()
            except KeyboardInterrupt:
                print("interrupted", flush=True)
        os._exit(0)
    """
    with subprocess.Popen(
        [sys.executable, "-c", code],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
    ) as child:
        for _ in range(4):
            assert child.stdout.readline() == "waiting\n"
            time.sleep(0.2)
            child.send_signal(signal.SIGINT)
            assert child.stdout.readline() == "interrupted\n"


def test_exit_and_fork_with_work_pending():
    run_python("""
        import os
        x = torch.ones(500, 500, device="npu")
        pinned = (x @ x).to("cpu", non_blocking=True)
        asleep, waiting, busy = (torch.npu.Stream() for _ in range(3))
        with torch.npu.stream(busy):
            products = [x @ x for _ in range(200)]
        with torch.npu.stream(asleep):
            torch.npu._sleep(10**10 if torch_npu._C._engine_name() == "cuda" else 10**15)
            pinned.copy_(x, non_blocking=True)
        waiting.wait_stream(asleep)
        if (pid := os.fork()) == 0:
            del products, x
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
    """)


def test_an_event_belongs_to_the_device_of_its_record():
    first, second = (torch.npu.Event(enable_timing=True) for _ in range(2))
    assert first.device is None
    first.record(), second.record(torch.npu.default_stream(1))
    first.synchronize(), second.synchronize()
    assert (first.device.index, second.device.index) == (0, 1)
    with pytest.raises(RuntimeError, match="one device"):
        first.elapsed_time(second)
