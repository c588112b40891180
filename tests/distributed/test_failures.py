"""Ranks that die, stay away or disagree. The others must get an error that names the call."""

import datetime
import os
import signal
import sys
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torch_npu
from distributed.ranks import backend_of, case, environment, launch, same
from support import run_process


@pytest.fixture(autouse=True)
def over_gloo():
    if torch_npu._C._physical_device(1) != 0:
        pytest.skip("NCCL has a watchdog instead, which ends the process")


def test_failures():
    launch(__file__, 2)


def test_a_killed_rank_and_exits(tmp_path):
    code = f"from distributed.test_failures import endings; endings({str(tmp_path)!r})"
    assert "all ended well" in run_process("-c", code, **environment(2)).stdout


def impatient_group():
    group = dist.new_group()
    dist.barrier(group)
    backend_of(group)._set_default_timeout(datetime.timedelta(seconds=0.5))
    return group


def fails(pattern):
    return pytest.raises(dist.DistBackendError, match=pattern)


@case
def a_rank_stays_away(rank, size):
    x = torch.ones(4).npu()
    for name, call in {
        "all_reduce #2": lambda group: dist.all_reduce(x, group=group),
        "recv from rank 1": lambda group: dist.recv(x, 1, group),
        "barrier": dist.barrier,
    }.items():
        group = impatient_group()
        if rank == 0:
            with fails(f"{name} .*did not join it in time"):
                call(group)
            with fails(f"broadcast cannot run, because hccl {name}"):
                dist.broadcast(x, 0, group)
        dist.barrier()


@case
def a_stream_or_future_hands_on_the_failure(rank, size):
    x = torch.ones(4).npu()
    group = impatient_group()
    if rank == 0:
        with (
            pytest.raises(RuntimeError, match="all_reduce #2"),
            torch.npu.stream(torch.npu.Stream()),
        ):
            dist.all_reduce(x, group=group)
            x.cpu()
    dist.barrier()

    model = nn.parallel.DistributedDataParallel(
        nn.Linear(4, 1).npu(), process_group=(group := dist.new_group())
    )
    dist.barrier(group)
    backend_of(group)._set_default_timeout(datetime.timedelta(seconds=0.5))
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"all_reduce .*did not join"):
            model(x).backward()
            model.module.weight.grad.cpu()
    dist.barrier()


@case
def a_wait_may_have_its_own_limit(rank, size):
    x = torch.ones(4).npu()
    if rank == 0:
        work = dist.irecv(x, 1)
        with fails("recv from rank 1 .* within 50 ms"):
            work.wait(datetime.timedelta(milliseconds=50))
        assert not work.is_completed()
    dist.barrier()
    work.wait() if rank == 0 else dist.send(x * 2, 0)
    same(x, torch.full((4,), 2.0 - rank))


@case
def ranks_disagree(rank, size):
    x, group = torch.ones(4).npu(), dist.new_group()
    rebuild = False
    for pattern, call in {
        "rank 0 has 12 bytes for rank 1, which expects 16": lambda: dist.all_reduce(
            x[: 3 + rank], group=group
        ),
        "rank 0 called all_reduce with SUM of Float but rank 1 called barrier": lambda: (
            dist.barrier(group) if rank else dist.all_reduce(x, group=group)
        ),
        "from 0 but .* from 1": lambda: dist.broadcast(x, rank, group),
        "rank 0 has 4 bytes for rank 1, which expects 8": lambda: dist.all_to_all_single(
            x.clone(), x, [3 - rank, 1 + rank], [3 - rank, 1 + rank], group
        ),
    }.items():
        with fails(pattern):
            call()
        dist.reinit_process_group(group, rebuild := not rebuild)

    if rank == 0:
        dist.send(x, 1, group)
    else:
        with fails("rank 0 has 16 bytes for rank 1, which expects 8"):
            dist.recv(x[:2], 0, group)
    dist.reinit_process_group(group, rebuild_link=False)
    dist.all_reduce(x, group=group)
    same(x, torch.full((4,), 2.0))


def spoiled(x):
    """Work that fails after its launch."""
    index = torch.full((4,), 7, device="npu")
    torch.npu._sleep(50_000_000)
    return x.gather(0, index)


@case
def an_error_of_queued_work_reaches_the_peers(rank, size):
    x = torch.ones(4).npu()
    torch.npu.synchronize()
    for call in (dist.all_reduce, lambda y: dist.recv(y, 0) if rank else dist.send(y, 1)):
        with torch.npu.stream(torch.npu.Stream()), pytest.raises(RuntimeError) as caught:
            call(y := x.clone() if rank else spoiled(x))
            y.cpu()
        caught.match("work that failed on rank 0: .*7" if rank else "7")
        dist.all_reduce(y := x.clone())
        same(y, torch.full((4,), 2.0))


@case
def messages_never_cross(rank, size):
    group = dist.new_group()
    one, two = torch.ones(2).npu(), torch.full((2,), 2.0).npu()
    for pattern, receive in {
        "is Float with tag 1, but rank 1 expects Float with tag 2": (two, 0, group, 2),
        "is Float with tag 1, but rank 1 expects Int with tag 1": (one.int(), 0, group, 1),
    }.items():
        if rank == 0:
            dist.send(one, 1, group, tag=1)
        else:
            with fails(f"{pattern}.*hccl-message-order"):
                dist.recv(*receive)
        dist.reinit_process_group(group)

    with fails("in parts #.* but rank 1"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dist.all_reduce_coalesced([one[: 1 + rank], two[: 2 - rank]], group=group)


@case
def a_batch_that_was_left_open_swallows_no_message(rank, size):
    group = dist.new_group()
    backend_of(group)._group_start()
    with pytest.raises(RuntimeError, match="start only when it ends"):
        dist.recv(torch.ones(2).npu(), 1 - rank, group)


def killed(rank, x):
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with fails("all_gather_into_tensor #2 .* has died"):
        dist.all_gather_into_tensor(x.new_empty(8), x)


def leaves_work_behind(rank, x):
    """A collective is completed at exit, and a receive that nobody serves is not waited for."""
    dist.irecv(x.clone(), 1 - rank)
    time.sleep(0.3 * rank)
    work = dist.all_reduce(x, async_op=True)
    if rank == 1:
        work.wait()
        same(x, torch.full((4,), 2.0))


def never_asks(rank, x):
    dist.all_reduce(x[: 1 + rank], async_op=True)


def interrupted(rank, x):
    if rank == 1:
        time.sleep(60)  # Until the parent ends it.
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    dist.all_reduce(x)


def endings(folder):
    """Forks by hand, so that each rank ends as a program does."""
    for ending, expected in [
        (killed, [0, -signal.SIGKILL]),
        (leaves_work_behind, [0, 0]),
        (never_asks, [1, 1]),
        (interrupted, [-signal.SIGINT, -signal.SIGKILL]),
    ]:
        children = []
        for rank in range(2):
            if (child := os.fork()) == 0:
                torch.npu.set_device(rank)
                store, timeout = (
                    f"file://{folder}/{ending.__name__}",
                    datetime.timedelta(seconds=90),
                )
                dist.init_process_group("hccl", store, timeout, 2, rank)
                dist.barrier()
                ending(rank, torch.ones(4).npu())
                sys.exit()
            children.append(child)
        start = time.monotonic()
        codes = [os.waitstatus_to_exitcode(os.waitpid(children[0], 0)[1])]
        if ending is interrupted:
            os.kill(children[1], signal.SIGKILL)
        codes.append(os.waitstatus_to_exitcode(os.waitpid(children[1], 0)[1]))
        assert codes == expected, ending.__name__
        assert time.monotonic() - start < 50, f"{ending.__name__} waited for the timeout"
    print("all ended well")
