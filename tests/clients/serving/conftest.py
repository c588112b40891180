import pytest


@pytest.fixture(autouse=True)
def on_this_machine_only(monkeypatch, tmp_path):
    """Without the first two, vLLM looks for the machine's address and reports on its use."""
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)  # vllm-ascend writes a folder here.
