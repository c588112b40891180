"""Error codes, log lines, paths, text files, refusals and the environment report."""

import os
import re
import stat

import pytest
import torch

import torch_npu
from support import ENGINE
from torch_npu import _text
from torch_npu.utils import _error_code, collect_env, npu_intercept, unsupport_api, utils
from torch_npu.utils._path_manager import PathManager


@pytest.mark.parametrize(("number", "area"), [*enumerate(["pta", "ops", "dist", "graph", "prof"])])
def test_error_codes(monkeypatch, number, area):
    torch.npu.init()
    suffix = getattr(_error_code, f"{area}_error")
    assert re.fullmatch(
        rf"\n\[ERROR\] \d{{4}}(-\d\d){{3}}:\d\d:\d\d \(PID:{os.getpid()}, Device:0, RankID:-1\) "
        rf"ERR0{number}002 {area.upper()} invalid type",
        suffix(_error_code.ErrCode.TYPE),
    )
    monkeypatch.setenv("TORCH_NPU_COMPACT_ERROR_OUTPUT", "1")
    assert suffix(_error_code.ErrCode.TYPE) == ""


def test_log_lines(capsys, monkeypatch):
    for log in (utils._print_info_log, utils._print_warn_log, utils._print_error_log):
        log("text")
    line = rf"(?m)^[\d-]{{10}} [\d:]{{8}}\({os.getpid()}\)-\[(\w+)\] text$"
    assert re.findall(line, capsys.readouterr().out) == ["INFO", "WARNING", "ERROR"]
    assert utils._should_print_warning()
    monkeypatch.setenv("RANK", "1")
    assert not utils._should_print_warning()


def test_paths_are_made_private_and_removed(tmp_path):
    folder, file = tmp_path / "a" / "b", tmp_path / "a" / "b" / "file"
    for _ in range(2):
        PathManager.make_dir_safety(folder)
        PathManager.create_file_safety(file)
        with file.open("a") as stream:
            stream.write("x")
    assert file.read_text() == "xx" and PathManager.check_path_is_writeable(file)
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o027 for path in (folder, file))

    (tmp_path / "link").symlink_to(folder)
    with pytest.warns(UserWarning, match="symbolic link"):
        PathManager.remove_path_safety(tmp_path / "link")
    assert file.exists()
    for _ in range(2):
        PathManager.remove_file_safety(file)
        PathManager.remove_path_safety(tmp_path / "a")
    assert not [*tmp_path.iterdir()] and not PathManager.check_path_is_readable(file)


def test_bad_paths(tmp_path):
    (file := tmp_path / "file").touch()
    for call, path, code in (
        (PathManager.check_input_file_path, tmp_path, "00001"),
        (PathManager.check_input_directory_path, file, "00001"),
        (PathManager.check_directory_path_readable, tmp_path / "none", "00008"),
        (PathManager.make_dir_safety, file / "below", "00010"),
        (PathManager.remove_file_safety, tmp_path, "00010"),
    ):
        with pytest.raises(RuntimeError, match=f"ERR{code}"):
            call(path)
    for path, cause in (("a;b", "';'"), ("x" * 256, "255"), ("x/" * 3000, "4096")):
        with pytest.warns(UserWarning, match=cause):
            PathManager.check_input_file_path(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_files_as_editors_save_them(tmp_path, encoding, newline):
    (tmp_path / "file").write_text('{\n"é": 1}\n', encoding, newline=newline)
    assert _text.read_text(tmp_path / "file") == '{\n"é": 1}\n'
    assert _text.read_json(tmp_path / "file") == {"é": 1}


def test_unknown_encodings_are_not_guessed(tmp_path):
    (tmp_path / "file").write_text('{\n"é": 1}', "cp1252")
    with pytest.raises(ValueError, match="line 2: byte 0xe9"):
        _text.read_json(tmp_path / "file")


def test_refusals():
    with pytest.raises(RuntimeError) as refused:
        torch.ones([1] * 9, device="npu") + 1
    rule = npu_intercept.refusal_behind(refused.value)
    assert rule == unsupport_api.refusals()["max-rank"] and rule.remedy in str(refused.value)
    assert npu_intercept.refusal_behind(RuntimeError("other")) is None
    assert "rotary-shape" not in unsupport_api.refusals()  # It only warns.


def test_environment_report(capsys, monkeypatch):
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    collect_env.main()
    report = capsys.readouterr().out
    assert f"Torch-npu version: {torch_npu.__version__}\n" in report
    assert f"CANN:\n{torch.version.cann}\n" in report and "CUDA runtime" not in report
    assert f"emulates {torch.npu.get_device_name()}" in report
    assert f"npu:1 runs on {'GPU' if ENGINE == 'cuda' else 'the CPU'}" in report
    assert os.path.isdir(f"{collect_env.get_torch_npu_install_path()}/torch_npu")


def test_cann_version_of_another_installation(tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    assert collect_env.get_cann_version() == "not known"
    (tmp_path / "ascend_toolkit_install.info").write_text(
        "innerversion=V1\r\nversion = '8.0.RC2' # x\r\n"
    )
    assert collect_env.get_cann_version() == "8.0.RC2"
    (tmp_path / "link").symlink_to(tmp_path)
    with pytest.raises(RuntimeError, match="soft chain"):
        collect_env.check_directory_path_readable(str(tmp_path / "link"))


def test_the_environment_report_in_parts(monkeypatch, tmp_path):
    monkeypatch.setattr(collect_env._pytorch, "run", lambda _command: (1, "", ""))
    monkeypatch.setattr(collect_env._pytorch, "get_pip_packages", lambda _run: ("pip3", "a==1"))
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", "max_split_size_mb:32")
    found = collect_env.get_env_info()
    assert isinstance(found, collect_env.SystemEnv)
    assert found.caching_allocator_config == "max_split_size_mb:32"
    assert found.torch_npu_version == collect_env.get_torch_npu_version() == torch_npu.__version__
    text = collect_env.pretty_str(found._replace(gcc_version=None))
    assert "GCC version: Could not collect" in text and "[pip3] a==1" in text
    assert f"on its {ENGINE} engine" in collect_env.get_pretty_env_info()

    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.warns(UserWarning, match="another user"):
        collect_env.check_path_owner_consistent(str(tmp_path))
