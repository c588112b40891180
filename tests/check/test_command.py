"""`anynpu check` and `anynpu info`, as a user runs them."""

import html.parser
import json
import signal
import subprocess
import sys
import textwrap

import pytest
import torch

from anynpu._check import findings, mailbox, page, terminal
from anynpu._check.collector import Collector
from support import ENGINE, ROOT, run_process

STORED = json.loads((ROOT / "tests/vectors/check-report-1.json").read_text())
HOSTILE = "</pre><script>alert('&amp;')</script>"

PROGRAM = f"""\
import multiprocessing, os, subprocess, sys
import torch

def download():
    return torch.ones(4, device="npu").to("cpu", non_blocking=True).tolist()  # {HOSTILE}

if sys.argv[1:] == ["child"]:
    download()
    os._exit(0)
worker = multiprocessing.get_context("fork").Process(target=lambda: [download() for _ in range(3)])
worker.start(), worker.join()
subprocess.run([sys.executable, __file__, "child"], check=True)
big = torch.zeros(1 << 20, device="npu")
del big
torch.npu.reset_peak_memory_stats()
x = torch.ones([1] * 9, device="npu")
for _ in range(5):
    torch.hypot(x.view(1), x.view(1))
print("the end", sys.argv[1:])
"""


def anynpu(*arguments, **variables):
    return run_process("-m", "anynpu", *arguments, check=False, **variables)


@pytest.fixture
def script(tmp_path):
    def write(code):
        (tmp_path / "script.py").write_text(textwrap.dedent(code))
        return tmp_path / "script.py"

    return write


def test_the_notes_grow_with_the_findings_and_no_faster(tmp_path):
    def bytes_posted(count):
        (folder := tmp_path / str(count)).mkdir()
        collector, x = Collector(folder), torch.ones(1, device="npu")
        code = compile("torch.hypot(x, x)\n" * count, "generated.py", "exec")
        collector.start()
        exec(code, {"torch": torch, "x": x})
        collector.stop()
        notes = mailbox.Reader(folder).take()
        groups = [group for one in notes for group in one["findings"]]
        lines = [group["evidence"][0]["frames"][0]["line"] for group in groups]
        assert lines == list(range(1, count + 1))
        return len(json.dumps(groups))

    assert bytes_posted(300) < 11 * bytes_posted(30)


class Parsed(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def form_of(value):
    if isinstance(value, dict):
        return {key: form_of(item) for key, item in value.items()}
    return [form_of(value[0])] if isinstance(value, list) else type(value)


def test_a_run_with_children(script, tmp_path):
    outputs = ["--json", tmp_path / "r.json", "--html", tmp_path / "r.html"]
    done = anynpu("check", *outputs, script(PROGRAM), "--json", HOSTILE, ANYNPU_RULES="off")
    assert (done.returncode, done.stdout) == (1, f"the end {['--json', HOSTILE]}\n"), done.stderr

    report = json.loads((tmp_path / "r.json").read_text())
    assert form_of(report) == form_of(STORED), "a new format needs a new version and fixture"
    assert (report["format_version"], report["errors"], report["warnings"]) == (1, 2, 1)
    seen = {
        group["id"]: (
            group["count"],
            len(group["processes"]),
            [evidence["frames"][-1]["line"] for evidence in group["evidence"]],
        )
        for group in report["findings"]
    }
    assert seen == {
        "pending-download": (4, 2, [5, 5]),
        "max-rank": (1, 1, [16]),
        "cpu-fallback": (5, 1, [18]),
    }
    largest = max(report["memory"], key=lambda timeline: timeline["peak_bytes"])
    assert largest["peak_bytes"] == max(largest["levels"]) == (4 << 20) + 512
    assert largest["peak_frames"][0]["source"].startswith("big = ")

    for part in ("4 times, in 2 processes", "4.0 MiB of 64.0 GiB", "2 errors, 1 warning.", HOSTILE):
        assert part in done.stderr
    shown = Parsed((tmp_path / "r.html").read_text())
    assert shown.text.count(HOSTILE) >= 2 and {"svg", "path"} <= shown.tags
    assert "script" not in shown.tags and not {"src", "href"} & shown.attributes


def test_the_options_reach_a_module(script, tmp_path):
    script("""
        import sys, torch
        x = torch.ones(2, device="npu:2", dtype=torch.bfloat16)
        with torch.npu.stream(torch.npu.Stream(2)):
            x.sum().item()
        print(torch.npu.get_device_name(), torch.npu.device_count(), *sys.argv[1:])
    """)
    options = ["--chip", "310p", "--devices", 3, "--waive", "bfloat16", "--waive", "stream-race"]
    path = ":".join([str(tmp_path), *sys.path])
    done = anynpu("check", *options, "-m", "script", "--chip", "-m", PYTHONPATH=path)
    assert (done.returncode, done.stdout) == (0, "Ascend310P3 3 --chip -m\n"), done.stderr
    assert "npu:2" in done.stderr and done.stderr.endswith("0 errors, 0 warnings.\n")


@pytest.mark.parametrize(
    ("code", "status"),
    [("pass", 0), ("raise SystemExit(7)", 7), ("import os; os.kill(os.getpid(), 9)", 137)],
)
def test_the_status_is_the_scripts_own(script, code, status):
    done = anynpu("check", script(code))
    assert done.returncode == status and "No process was seen to use an npu" in done.stderr


def test_a_script_that_is_stopped_is_still_reported_on(script):
    code = """
        import time, torch
        torch.ones(2, device="npu").to("cpu", non_blocking=True).sum()
        print(flush=True)
        time.sleep(300)
    """
    command = [sys.executable, "-m", "anynpu", "check", script(code)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert b"pending-download" in process.stderr.read()
    assert process.returncode == 128 + signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a script"),
        (["-m"], "give a script"),
        (["missing.py"], "no file 'missing.py'"),
        (["--chip", "A9", "SCRIPT"], "A2, A3, 950, 310P"),
        (["--devices", "17", "SCRIPT"], "1 to 16"),
        (["--waive", "race", "SCRIPT"], "stream-race, missing-record-stream"),
        (["--json", "no/such/r.json", "SCRIPT"], "directory that exists"),
        (["--html", "SCRIPT", "SCRIPT"], "would overwrite the script"),
    ],
)
def test_bad_arguments_are_refused_before_the_run(script, arguments, message):
    path = script("print('ran')")
    done = anynpu("check", *(path if word == "SCRIPT" else word for word in arguments))
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr


def test_a_stored_report_still_renders():
    assert STORED["format_version"] == findings.FORMAT_VERSION
    for text in (terminal.render(STORED), Parsed(page.render(STORED)).text):
        assert "stream-race" in text and "y = x * 2" in text and "of 64.0 GiB" in text


def test_every_text_of_a_report_stays_text():
    def spoiled(value, key=None):
        if isinstance(value, dict):
            return {name: spoiled(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [spoiled(item) for item in value]
        ours = key in ("id", "severity", "message", "remedy", "name")
        return (
            f'"><img src=x>\x1b[2J\udc80{value}' if isinstance(value, str) and not ours else value
        )

    text = page.render(spoiled(STORED))
    assert Parsed(text).tags == Parsed(page.render(STORED)).tags
    assert b"\x1b" not in (text + terminal.render(spoiled(STORED))).encode()


def test_info():
    done = anynpu("info", ANYNPU_CHIP="A3", ANYNPU_DEVICES=3)
    rows = dict(row.split(None, 1) for row in done.stdout.splitlines())
    assert (rows["engine"], rows["devices"], rows["torch"]) == (ENGINE, "3", torch.__version__)
    assert rows["chip"] == "Ascend910_9382 (A3), 61.3 GiB" and "npu:2" in rows
    verdict, reason = rows["CUDA"].split(": ", 1)
    assert verdict == ("in use" if ENGINE == "cuda" else "not in use") and len(reason) > 10


def test_info_says_why_cuda_cannot_be_had():
    done = anynpu("info", ANYNPU_ENGINE="cuda", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert done.stderr.startswith("anynpu: ANYNPU_ENGINE=cuda cannot be used: ")
