import contextlib
import functools
import io
import os
import shutil
import signal
import stat
import subprocess
import sys
import threading
import zipfile

import pytest
import torch

from support import run_process, run_python
from torch_npu.utils import _replacement, save_async
from torch_npu.utils._background_writer import wait


@pytest.fixture
def held(tmp_path_factory):
    """Keeps the writing thread busy, on a pipe, until the result is called."""
    os.mkfifo(pipe := tmp_path_factory.mktemp("held") / "pipe")
    save_async([], pipe)
    release = functools.cache(pipe.read_bytes)
    yield release
    release()
    wait()


def test_later_changes_do_not_reach_the_file(tmp_path, held):
    model = torch.nn.Linear(64, 64).npu()
    state = {"weight": model.weight, "host": torch.zeros(3), "losses": [1.0]}
    expected = model.weight.detach().cpu() + 1
    stream = torch.npu.Stream()
    stream.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(stream), torch.no_grad():
        torch.npu._sleep(50_000_000)
        model.weight += 1
        save_async(state, buffer := io.BytesIO(), model=model)
        save_async(state, tmp_path / "file", model=model)
        model.weight.zero_(), state["host"].add_(1), state["losses"].append(2.0)
    stream.synchronize()
    assert not (tmp_path / "file").exists()
    held()
    for file in (io.BytesIO(buffer.getvalue()), tmp_path / "file"):
        loaded = torch.load(file)
        assert loaded["weight"].cpu().equal(expected)
        assert (loaded["host"].tolist(), loaded["losses"]) == ([0, 0, 0], [1.0])


def test_the_last_call_wins_and_links_and_modes_stay(tmp_path, monkeypatch):
    (tmp_path / "file").touch(0o600)
    (tmp_path / "latest").symlink_to("file")
    monkeypatch.chdir(tmp_path)
    for step in range(10):
        save_async(torch.full((100_000 >> step,), step, device="npu"), "latest")
    monkeypatch.undo()
    wait()
    assert torch.load(tmp_path / "file")[0] == 9
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == 0o600
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "latest"]


def save_through_a_file(value, path):
    with path.open("wb") as file:
        torch.save(value, file)


def save_and_rename(value, path):
    torch.save(value, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)


@pytest.mark.parametrize("existed", [False, True])
@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        functools.partial(torch.save, _use_new_zipfile_serialization=False),
        save_through_a_file,
        save_and_rename,
        save_async,
    ],
)
def test_a_later_save_wins(tmp_path, held, save, existed):
    path = tmp_path / "last.pt"
    if existed:
        save(0, path)
    save_async(1, path)
    save(2, path)
    held()
    assert torch.load(path, weights_only=False) == 2
    wait()
    assert list(tmp_path.iterdir()) == [path]


def test_the_last_call_wins_where_times_cannot_be_set(tmp_path, held, monkeypatch):
    monkeypatch.setattr(os, "utime", lambda *_, **__: None)
    for step in range(3):
        save_async(step, tmp_path / "file")
    held()
    assert torch.load(tmp_path / "file") == 2


def test_a_save_that_comes_just_before_the_rename_wins(tmp_path, monkeypatch):
    torch.save(0, path := tmp_path / "last.pt")
    rename = _replacement._rename

    def after_a_save(source, target, how):
        if how == _replacement._EXCHANGE:
            torch.save(2, path)
        return rename(source, target, how)

    (tmp_path / "a").touch()
    if not rename(tmp_path / "a", path.with_suffix(".b"), _replacement._NO_REPLACE):
        pytest.skip("this file system has only the plain rename")
    monkeypatch.setattr(_replacement, "_rename", after_a_save)
    save_async(1, path)
    assert torch.load(path) == 2


def test_a_checkpoint_that_is_moved_away_meanwhile_loses_nothing(tmp_path, held):
    torch.save(0, path := tmp_path / "last.pt")
    save_async(1, path)
    path.rename(tmp_path / "previous.pt")
    held()
    assert (torch.load(tmp_path / "previous.pt"), torch.load(path)) == (0, 1)


def test_a_file_object_may_be_closed_at_once(tmp_path, held):
    with (tmp_path / "file").open("wb") as file:
        save_async(torch.arange(3, device="npu"), file)
    assert torch.load(tmp_path / "file").tolist() == [0, 1, 2]
    with open("/dev/full", "wb", buffering=0) as full, pytest.raises(OSError, match="No space"):
        save_async(1, full)


@pytest.mark.parametrize("loads", [False, True])
def test_a_failure_raises_once_in_a_later_call(tmp_path, held, loads):
    (folder := tmp_path / "folder").mkdir()
    save_async(1, folder / "file")
    shutil.rmtree(folder)
    held()
    with pytest.raises(RuntimeError, match=r"save_async failed to write .*folder/file"):
        if loads:
            torch.load(folder / "file")
        for _ in range(6):  # More than can be pending.
            save_async(2, tmp_path / "next")
    assert loads or torch.load(tmp_path / "next") == 2


def test_a_forked_worker_and_an_exit_handler_fail_too():
    done = run_python(
        """
        import atexit, multiprocessing
        save = torch_npu.utils.save_async
        worker = multiprocessing.get_context("fork").Process(target=save, args=(1, "/dev/full"))
        worker.start(), worker.join()
        print(worker.exitcode)
        atexit.register(save, 1, "/dev/full")
        """,
        check=False,
    )
    assert (done.stdout.strip(), done.returncode) == ("1", 1)


def test_the_pickle_protocol():
    save_async([1], file := io.BytesIO(), pickle_protocol=4)
    wait()
    with zipfile.ZipFile(file) as archive:
        assert archive.read("archive/data.pkl").startswith(b"\x80\x04")


def test_mistakes_raise_in_the_caller(tmp_path):
    x = torch.ones(2, device="npu")
    for arguments, options, error, message in 2 * [
        (
            (x, tmp_path / "file"),
            {"_use_new_zipfile_serialization": False},
            RuntimeError,
            "ERR00001",
        ),
        ((x, tmp_path / "no/file"), {}, FileNotFoundError, "no such directory"),
        ((x, tmp_path), {}, IsADirectoryError, "a directory"),
        ((x, 3), {}, TypeError, "a path or a file"),
        ((threading.Lock(), tmp_path / "file"), {}, TypeError, "cannot pickle"),
        (([x, x.view(torch.int32)], tmp_path / "file"), {}, RuntimeError, "different types"),
    ]:
        with pytest.raises(error, match=message):
            save_async(*arguments, **options)
    save_async(x, tmp_path / "other")
    wait()
    assert [path.name for path in tmp_path.iterdir()] == ["other"]


def test_a_failed_write_is_reported_and_writes_end_before_the_process(tmp_path):
    torch.save("earlier", tmp_path / "full")
    done = run_python(
        f"""
        import atexit, os, resource
        os.chdir({str(tmp_path)!r})
        big, small = torch.ones(1 << 20, device="npu"), torch.arange(3.0, device="npu")
        atexit.register(torch_npu.utils.save_async, small, "in_handler")
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))  # Writes fail beyond that.
        torch_npu.utils.save_async({{"weight": small}}, "last")
        torch_npu.utils.save_async(big, "full")
    """,
        check=False,
    )
    assert done.returncode == 1
    assert f"save_async failed to write {tmp_path / 'full'}: [Errno 27]" in done.stderr
    assert torch.load(tmp_path / "full") == "earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["full", "in_handler", "last"]

    code = "import sys, torch; print(torch.load(sys.argv[1], 'cpu'), 'torch_npu' in sys.modules)"
    plain = run_process("-c", code, tmp_path / "last", TORCH_DEVICE_BACKEND_AUTOLOAD=0)
    assert plain.stdout.strip() == "{'weight': tensor([0., 1., 2.])} False"


def test_a_full_disk_leaves_the_earlier_checkpoint(tmp_path):
    def on_a_small_disk(*command):
        mount = 'mount -t tmpfs -o size=1m none "$0" && cd "$0" && exec "$@"'
        shell = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
        return subprocess.run([*shell, *command], capture_output=True, text=True, check=False)

    if not shutil.which("unshare") or on_a_small_disk("true").returncode != 0:
        pytest.skip("cannot mount a file system")
    code = """if True:
        import os, torch, torch_npu
        torch.save("earlier", "full")
        torch_npu.utils.save_async(torch.ones(1 << 20, device="npu"), "full")
        try:
            torch.load("full")
        except RuntimeError:
            torch_npu.utils.save_async(torch.ones(1 << 17, device="npu"), "half")  # Needs the room.
        torch_npu.utils._background_writer.wait()
        print(sorted(os.listdir()), torch.load("full"), torch.load("half").sum().item())
    """
    done = on_a_small_disk(sys.executable, "-c", code)
    assert f"save_async failed to write {tmp_path / 'full'}: [Errno 28]" in done.stderr
    assert done.stdout.strip() == f"['full', 'half'] earlier {2.0**17}", done.stderr


def test_dying_during_a_write_leaves_the_earlier_checkpoint(tmp_path):
    torch.save("earlier", tmp_path / "file")
    code = f"""
        import resource, signal
        big = torch.ones(1 << 20, device="npu")
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # The kernel kills us a quarter of the way.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        torch_npu.utils.save_async(big, {str(tmp_path / "file")!r})
    """
    assert run_python(code, check=False).returncode == -signal.SIGXFSZ
    assert torch.load(tmp_path / "file") == "earlier"
    with contextlib.suppress(OSError):  # Where the file system has nameless files.
        os.close(os.open(tmp_path, os.O_WRONLY | os.O_TMPFILE))
        assert [path.name for path in tmp_path.iterdir()] == ["file"]
