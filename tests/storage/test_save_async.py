import io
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
from torch_npu.utils import save_async
from torch_npu.utils._background_writer import wait


class SlowFile(io.BytesIO):
    def __init__(self):
        super().__init__()
        self.opened = threading.Event()

    def write(self, data):
        assert self.opened.wait(60)
        return super().write(data[:1000])


def test_later_changes_do_not_reach_the_file(tmp_path):
    model = torch.nn.Linear(64, 64).npu()
    state = {"weight": model.weight, "host": torch.zeros(3), "losses": [1.0]}
    expected = model.weight.detach().cpu() + 1
    stream = torch.npu.Stream()
    stream.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(stream), torch.no_grad():
        torch.npu._sleep(50_000_000)
        model.weight += 1
        save_async(state, slow := SlowFile(), model=model)
        save_async(state, tmp_path / "file", model=model)
        model.weight.zero_(), state["host"].add_(1), state["losses"].append(2.0)
    stream.synchronize()
    assert not (tmp_path / "file").exists()
    slow.opened.set()
    wait()
    for file in (io.BytesIO(slow.getvalue()), tmp_path / "file"):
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
    done = run_python(f"""
        import atexit, os, resource
        os.chdir({str(tmp_path)!r})
        big, small = torch.ones(1 << 20, device="npu"), torch.arange(3.0, device="npu")
        atexit.register(torch_npu.utils.save_async, small, "in_handler")
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))  # Writes fail beyond that.
        torch_npu.utils.save_async(big, "full")
        torch_npu.utils.save_async({{"weight": small}}, "last")
    """)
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
        torch_npu.utils.save_async(torch.ones(1 << 17, device="npu"), "half")  # Needs the room.
        torch_npu.utils._background_writer.wait()
        print(sorted(os.listdir()), torch.load("full"), torch.load("half").sum().item())
    """
    done = on_a_small_disk(sys.executable, "-c", code)
    assert f"save_async failed to write {tmp_path / 'full'}: [Errno 28]" in done.stderr
    assert done.stdout.strip() == f"['full', 'half'] earlier {2.0**17}"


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
    assert [path.stat().st_size for path in tmp_path.glob(".file.*.partial")] == [1 << 20]
    assert torch.load(tmp_path / "file") == "earlier"
