"""Random, correctly synchronised programs must equal their serial result on the CPU."""

import queue
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

THREADS, SLOTS, STEPS = 4, 5, 24

# Exact on int64. Some are queued on the host, and some make the caller wait.
OPERATORS = [
    lambda a, b: a + b,
    lambda a, b: (a * b) % 1009,
    lambda a, b: a.cumsum(0) - b.T,
    lambda a, b: torch.where(a > b, a, b.flip(0)),
    lambda a, b: torch.cat([a[:2], b[2:]]).sort(1).values,
    lambda a, b: (a % 100).float().long().maximum(b),
]


def draw_program(seed):
    """Each step is (thread, stream, kind, target, source, operator)."""
    rng = random.Random(seed)
    kinds = ["operator"] * 3 + ["in place", "copy", "through the host", "sleep"]
    return [
        (
            rng.randrange(THREADS),
            rng.randrange(4),
            rng.choice(kinds),
            *rng.sample(range(SLOTS), 2),
            rng.choice(OPERATORS),
        )
        for _ in range(STEPS)
    ]


def execute(kind, operator, target, source, device):
    """Returns the target's new tensor. Replacing the old one frees it."""
    if kind == "operator":
        return operator(target.to(device), source.to(device))
    if kind == "in place":
        return target.to(device).sub_(source.to(device))
    if kind == "copy":
        return target.to(device).copy_(source.T)
    if kind == "through the host":
        staged = (source.to(device) % 999).to("cpu", torch.int32, non_blocking=True)
        return staged.to(device, torch.int64, non_blocking=True)
    if device != "cpu":
        torch.npu._sleep(100_000)
    return target


def run_on_streams(program, tensors, streams, pool):
    """A step waits for the last steps on its slots: for their launch, then their event."""
    mailboxes = [queue.SimpleQueue() for _ in range(2 * len(program))]
    waits_for, last_user = [], {}
    for index, (_, _, _, *slots, _) in enumerate(program):
        waits_for.append([last_user[slot] for slot in slots if slot in last_user])
        last_user |= {slot: 2 * index + side for side, slot in enumerate(slots)}

    def run_thread(me):
        for index, (thread, which, kind, target, source, operator) in enumerate(program):
            if thread != me:
                continue
            stream = streams[which]
            for mailbox in waits_for[index]:
                stream.wait_event(mailboxes[mailbox].get(timeout=60))
            # A copy between devices runs on the source's current stream.
            helper = streams[which ^ 1]
            helper.wait_stream(stream)
            with torch.npu.stream(helper), torch.npu.stream(stream):
                for tensor in (tensors[target], tensors[source]):
                    tensor.record_stream(stream if tensor.device == stream.device else helper)
                tensors[target] = execute(
                    kind, operator, tensors[target], tensors[source], stream.device
                )
            done = stream.record_event()
            mailboxes[2 * index].put(done)
            mailboxes[2 * index + 1].put(done)

    list(pool.map(run_thread, range(THREADS)))


@pytest.mark.parametrize("seeds", [range(500), range(500, 1000)], ids=str)
def test_a_thousand_programs(seeds):
    streams = [torch.npu.default_stream(0), *(torch.npu.Stream(device) for device in (1, 0, 1))]
    with ThreadPoolExecutor(THREADS) as pool:
        for seed in seeds:
            program = draw_program(seed)
            expected = list(torch.randint(100, (SLOTS, 4, 4)))
            actual = [tensor.to(f"npu:{slot % 2}") for slot, tensor in enumerate(expected)]
            for _, _, kind, target, source, operator in program:
                expected[target] = execute(
                    kind, operator, expected[target], expected[source], "cpu"
                )

            run_on_streams(program, actual, streams, pool)
            torch.npu.synchronize(0)
            torch.npu.synchronize(1)
            assert [t.tolist() for t in actual] == [t.tolist() for t in expected], f"seed {seed}"
