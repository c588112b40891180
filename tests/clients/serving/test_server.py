"""The commands of docs/serving.md. Its first block is how `make test-clients` gets here."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import time

import psutil
import pytest

from support import ROOT


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def resident(process):
    """Of all its processes. Pages that they share count each time."""
    total = 0
    for member in [process, *process.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += member.memory_info().rss
    return total


@pytest.mark.timeout(3600)
def test_the_server_answers_within_8_gib(monkeypatch):
    monkeypatch.delenv("ANYNPU_DEVICES")
    page = (ROOT / "docs/serving.md").read_text().replace("8000", str(port := free_port()))
    _, serve, ask = re.findall(r"^```bash\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)
    server = psutil.Popen(["bash", "-ec", serve], start_new_session=True)
    peak = 0

    def wait_until(is_done):
        nonlocal peak
        while not is_done():
            assert server.poll() is None, "the server has stopped"
            peak = max(peak, resident(server))
            assert peak < 8 << 30
            time.sleep(0.5)

    def is_up():
        health = ["curl", "--fail", "--silent", f"http://127.0.0.1:{port}/health"]
        return subprocess.run(health, check=False).returncode == 0

    try:
        wait_until(is_up)
        client = subprocess.Popen(["bash", "-ec", ask], stdout=subprocess.PIPE)
        wait_until(lambda: client.poll() is not None)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    answer = json.loads(client.communicate()[0])["choices"][0]["message"]["content"]
    print(f"{answer!r}, with at most {peak / (1 << 30):.2f} GiB resident")
    assert "Paris" in answer
