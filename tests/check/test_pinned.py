"""The host against pending copies."""

import copy
import ctypes
import io
import pickle
import signal

import numpy as np
import pytest
import torch

from support import ENGINE, host_only, run_python

READS = {
    "item": lambda t: t[0].item(),
    "float": lambda t: float(t[0]),
    "bool": lambda t: bool(t[0]),
    "format": lambda t: f"{t[0]:.2f}",
    "repr": repr,
    "tolist": lambda t: t.tolist(),
    "numpy": lambda t: t.numpy(),
    "asarray": np.asarray,
    "dlpack": np.from_dlpack,
    "arithmetic": lambda t: t + 1,
    "list argument": lambda t: torch.stack([t, t]),
    "cast": lambda t: t.double(),
    "source": lambda t: torch.empty(8).copy_(t),
    "equal": lambda t: torch.equal(t, torch.ones(8)),
    "view": lambda t: t.view(2, 4).T.sum(),
    "deepcopy": copy.deepcopy,
    "pickle": pickle.dumps,
    "save": lambda t: torch.save({"t": t}, io.BytesIO()),
    "storage": lambda t: t.untyped_storage()[0],
    "pointer": lambda t: ctypes.c_float.from_address(t.data_ptr()).value,
    "scalar of an npu operator": lambda t: torch.ones(2, device="npu") * t[0],
}


@pytest.mark.parametrize("how", READS)
def test_however_a_download_is_read(found, how):
    if how == "pointer" and ENGINE == "cuda":
        pytest.skip("CUDA's small pinned buffers share their pages")
    x = torch.ones(8, device="npu")
    early = x.to("cpu", non_blocking=True)
    READS[how](early)
    assert set(found.ids()) == {"pending-download"}
    assert {one["frames"][-1]["file"] for one in found[0]["evidence"]} <= {__file__}

    found.clear()
    torch.npu.current_stream().synchronize()
    READS[how](early)
    assert not found


def test_looking_at_a_pending_tensor_is_not_reading_it(found):
    t = torch.ones(8, device="npu").to("cpu", non_blocking=True)
    t.shape, t.is_pinned(), t[2:].view(2, 3).T, t.detach(), t.cpu(), t.contiguous(), t.data_ptr()
    torch.zeros_like(t), t.new_ones(2), torch.ones(8).type_as(t), torch.ones(8).view_as(t)
    assert t.to("npu", non_blocking=True).sum().item() == 8  # In stream order.
    assert not found


WRITES = {
    "fill_": lambda t: t.fill_(2),
    "setitem": lambda t: t.__setitem__(3, 2),
    "copy_": lambda t: t.copy_(torch.ones(8)),
    "out": lambda t: torch.add(torch.ones(8), 1, out=t),
    "random": lambda t: t.normal_(),
    "foreach": lambda t: torch._foreach_zero_([t]),
    "numpy": lambda t: t.numpy().fill(2),
    "tensor over numpy": lambda t: torch.from_numpy(t.numpy()).zero_(),
}


@pytest.mark.parametrize("how", WRITES)
def test_however_an_upload_is_overwritten(found, how):
    staging = torch.ones(8).pin_memory()
    staging.to("npu", non_blocking=True)
    staging.sum(), staging.tolist(), staging.numpy().sum()
    assert not found
    WRITES[how](staging)
    torch.npu.current_stream().record_event().synchronize()
    assert set(found.ids()) == {"pending-upload"} and "event.synchronize()" in found[0]["remedy"]

    found.clear()
    WRITES[how](staging)
    assert not found


@pytest.mark.parametrize("elements", [8, 1 << 20])
@pytest.mark.parametrize("on_side_stream", [False, True])
def test_an_array_made_beforehand_is_watched(found, tmp_path, elements, on_side_stream):
    staging = torch.zeros(elements, pin_memory=True)
    array = staging.numpy()
    with torch.npu.stream(torch.npu.Stream() if on_side_stream else None):
        x = staging.to("npu", non_blocking=True)
        array[:] = 1
        torch.npu.synchronize()
        assert found.ids() == ["pending-upload"]
        if ENGINE == "cuda" and elements == 8:  # Its page is shared.
            return
        staging.copy_(x.fill_(2), non_blocking=True)
        array.sum()
        assert found.ids() == ["pending-upload", "pending-download"]

        staging.copy_(x, non_blocking=True)
        torch.npu.synchronize()
        (tmp_path / "file").write_bytes(array.data)  # A system call: no guard may be left.
    assert len(found) == 2 and np.fromfile(tmp_path / "file", np.float32).min() == 2


@pytest.mark.parametrize("through_numpy", [False, True])
def test_double_buffering_in_one_block_is_clean(found, through_numpy):
    slots, events = torch.empty(2, 8, pin_memory=True), [torch.npu.Event(), torch.npu.Event()]
    view = slots.numpy() if through_numpy else slots
    total = torch.zeros(8, device="npu")
    for step in range(6):
        events[step % 2].synchronize()
        view[step % 2] = step
        total += slots[step % 2].to("npu", non_blocking=True)
        events[step % 2].record()
    assert total[0].item() == 15 and not found


@pytest.mark.parametrize("elements", [256, 1000, 5000])
def test_system_calls_may_use_what_is_not_pending(found, tmp_path, elements):
    rows, neighbour = torch.zeros(3, elements).pin_memory(), torch.zeros(8).pin_memory()
    array, x = rows.numpy(), torch.ones(elements, device="npu")
    rows[1].copy_(x, non_blocking=True)
    x.copy_(rows[2], non_blocking=True)
    with open(tmp_path / "file", "w+b", buffering=0) as file:
        for part in (array[0], array[2], rows.numpy()[0], neighbour.numpy()):
            assert file.write(part) == part.nbytes
        for part in (array[0], neighbour.numpy()):
            file.seek(0)
            assert file.readinto(part) == part.nbytes
    torch.npu.synchronize()
    assert not found


def test_a_write_to_a_part_of_a_page_is_found_at_the_next_wait(found):
    rows = torch.zeros(2, 8).pin_memory()
    array = rows.numpy()
    x = rows[1].to("npu", non_blocking=True)
    array[0] = 1
    rows[1].copy_(x + 1)  # In stream order.
    assert not found
    rows[1].to("npu", non_blocking=True)
    array[1, 3] = 7
    torch.npu.synchronize()
    assert found.ids() == ["pending-upload"]


def test_a_buffer_that_moves_leaves_nothing_behind(found):
    staging = torch.zeros(4096, pin_memory=True)
    staging.data_ptr()
    staging.copy_(torch.ones(4096, device="npu"), non_blocking=True)
    torch.npu.synchronize()
    staging.to("npu", non_blocking=True)
    staging.resize_(1 << 16)
    torch.zeros(4096).pin_memory().numpy().fill(1)
    assert not found


@host_only
def test_watching_does_not_wait_for_what_the_caller_has_yet_to_do(found):
    staging = torch.zeros(8).pin_memory()
    staging.numpy()
    with torch.npu.stream(torch.npu.Stream()):
        torch.npu._sleep(2_500_000_000)
        staging.to("npu", non_blocking=True)
        assert not torch.npu.current_stream().query()


@pytest.mark.parametrize("waits", [False, True])
def test_few_of_many_kept_buffers_are_protected(found, waits):
    """Each costs time at every wait, and a mapping, of which a process has only so many."""

    def protected():
        with open("/proc/self/maps") as maps:
            return sum(line.split()[1].startswith("r--") for line in maps)

    kept = [torch.zeros(4096).pin_memory() for _ in range(300)]
    kept[0].to("npu", non_blocking=True)
    before = protected()
    for staging in kept:
        staging.numpy()
        staging.to("npu", non_blocking=True)
        if waits:
            torch.npu.synchronize()
    assert protected() - before <= (8 if waits else 72) and not found


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_dynamo_leaves_the_watched_methods_alone(found):
    compiled = torch.compile(lambda x, y: x + (x.data_ptr() == y.data_ptr()), backend="eager")
    assert compiled(torch.ones(1), torch.ones(1)).tolist() == [1]


def test_dropped_and_pageable_buffers_are_clean(found):
    pageable, x = torch.ones(8), torch.zeros(8, device="npu")
    for step in range(100):
        x += torch.empty(8, pin_memory=True).fill_(step).to("npu", non_blocking=True)
        x += pageable.fill_(1).to("npu", non_blocking=True)
    assert pageable.copy_(x, non_blocking=True)[0].item() == 5050 and not found


def test_two_streams_race_on_pinned_memory(found):
    t = torch.ones(8, device="npu").to("cpu", non_blocking=True)
    with torch.npu.stream(torch.npu.Stream()):
        t.to("npu", non_blocking=True)
    assert found.ids() == ["stream-race"]


def test_a_real_crash_is_still_one():
    code = """
        import ctypes, faulthandler, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable()
        staging = torch.zeros(8, pin_memory=True)
        array = staging.numpy()
        staging.to("npu", non_blocking=True)
        ctypes.string_at(8, 8)
    """
    done = run_python(code, check=False, TORCH_NPU_SANITIZER=1)
    assert done.returncode == -signal.SIGSEGV and "Segmentation fault" in done.stderr
