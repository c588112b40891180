"""An error of queued work reaches each wait that depends on it, once, and no other."""

import pytest
import torch
import torch.distributed as dist

from support import run_python

MESSAGE = r"aten::gather.*index 9 is out of bounds"


def fail_on(stream):
    """The result of work that fails on that stream, some time from now."""
    x, index = torch.ones(3, device=stream.device), torch.tensor([9], device=stream.device)
    torch.npu.synchronize(stream.device)
    with torch.npu.stream(stream):
        torch.npu._sleep(30_000_000)
        return x.gather(0, index)


def poll(awaited):
    while not awaited.query():
        pass


WAITS = {
    "device": lambda _: torch.npu.synchronize(),
    "stream": lambda _: torch.npu.current_stream().synchronize(),
    "event": lambda _: torch.npu.current_stream().record_event().synchronize(),
    "stream query": lambda _: poll(torch.npu.current_stream()),
    "event query": lambda _: poll(torch.npu.current_stream().record_event()),
    "item": lambda y: (y + 1).item(),
    "copy": lambda y: y.cpu(),
    "print": str,
    "nonzero": torch.nonzero,
    "mask": lambda y: y[y > 0],
}


@pytest.mark.parametrize("done_first", [False, True])
@pytest.mark.parametrize("wait", WAITS)
def test_it_is_raised_once_behind_two_other_streams(wait, done_first):
    failing, middle, after = torch.npu.Stream(), torch.npu.Stream(), torch.npu.Stream()
    y = fail_on(failing)
    if done_first:
        with torch.npu.stream(after):
            torch.npu._sleep(100_000_000)
        after.synchronize()
    middle.wait_stream(failing)
    torch.npu.current_stream().wait_event(middle.record_event())
    with pytest.raises(RuntimeError, match=MESSAGE):
        WAITS[wait](y)
    torch.npu.synchronize()
    assert (torch.ones(2, device="npu") + 1).tolist() == [2, 2]


def test_waits_that_do_not_depend_on_it_leave_it():
    failing, other = torch.npu.Stream(), torch.npu.Stream()
    before = failing.record_event()
    fail_on(failing)
    other.wait_event(before)
    with torch.npu.stream(other):
        torch.npu._sleep(100_000_000)
    for unrelated in (other, before, torch.npu.current_stream()):
        unrelated.synchronize()
    torch.npu.synchronize(1)
    torch.npu.empty_cache()
    with pytest.raises(RuntimeError, match=MESSAGE):
        failing.synchronize()


def test_each_of_two_errors_reaches_its_own_event():
    x, events = torch.ones(3, device="npu"), {}
    indices = {bad: torch.tensor([bad], device="npu") for bad in (7, 8)}
    with torch.npu.stream(stream := torch.npu.Stream()):
        for bad, index in indices.items():
            x.gather(0, index)
            events[bad] = stream.record_event()
    for bad, event in events.items():
        with pytest.raises(RuntimeError, match=f"index {bad} "):
            event.synchronize()


def test_it_follows_a_copy_to_another_device():
    y = fail_on(torch.npu.default_stream(1))
    with pytest.raises(RuntimeError, match=MESSAGE):
        y.to("npu:0").item()


def test_it_follows_an_interprocess_event():
    failing, event = torch.npu.Stream(), torch.npu.Event(interprocess=True)
    y = fail_on(failing)
    event.record(failing)
    event.wait()
    with pytest.raises(RuntimeError, match=MESSAGE):
        y.item()


def test_it_follows_a_collective():
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.all_reduce(torch.ones(1, device="npu"))
        y = fail_on(failing := torch.npu.Stream())
        with torch.npu.stream(failing):
            work = dist.all_reduce(y, async_op=True)
        with pytest.raises(RuntimeError, match=MESSAGE):
            work.wait()
            y.item()
    finally:
        dist.destroy_process_group()


def test_it_follows_a_replay_on_another_stream():
    x, index = torch.ones(3, device="npu"), torch.tensor([9], device="npu")
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        y = x.gather(0, index)
    with torch.npu.stream(replaying := torch.npu.Stream()):
        graph.replay()
    torch.npu.current_stream().wait_stream(replaying)
    with pytest.raises(RuntimeError, match=MESSAGE):
        y.item()


FAIL = """
    def fail():
        x, index = torch.ones(3, device="npu"), torch.tensor([9], device="npu")
        x.gather(0, index * 0).item()  # Loading a kernel waits for the GPU.
        with torch.npu.stream(torch.npu.Stream()):
            torch.npu._sleep(20 * 10**9)
            x.gather(0, index)
"""


def test_one_that_is_still_queued_at_exit_fails_the_process():
    done = run_python(FAIL + "    fail(); print('end')", check=False)
    assert (done.returncode, done.stdout) == (1, "end\n")
    assert "never waited for: aten::gather" in done.stderr and "index 9" in done.stderr


def test_it_fails_a_forked_worker_too():
    done = run_python(
        FAIL
        + """
    worker = torch.multiprocessing.get_context("fork").Process(target=fail)
    worker.start()
    worker.join()
    print(worker.exitcode)"""
    )
    assert done.stdout == "1\n" and "index 9" in done.stderr


def test_launch_blocking_raises_at_the_call_and_the_process_then_succeeds():
    code = """
        x, index = torch.ones(3, device="npu"), torch.tensor([9], device="npu")
        with torch.npu.stream(torch.npu.Stream()):
            try:
                x.gather(0, index)
            except RuntimeError as error:
                print(error)
    """
    assert "aten::gather: index 9" in run_python(code, ASCEND_LAUNCH_BLOCKING=1).stdout
