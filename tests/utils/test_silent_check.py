"""Silent data corruption detection, and the step-time log."""

import logging
import math
import os
import stat

import pytest
import torch
import torch.distributed as dist
from hypothesis import assume, given
from hypothesis import strategies as st

import torch_npu
from support import run_python
from torch_npu import _step_log
from torch_npu._silent_check import board, norms, settings, spikes
from torch_npu.utils import _asd_detector, asd_detector


@pytest.fixture
def reports(caplog):
    caplog.set_level(logging.INFO, "torch_npu.silent_check")
    return caplog


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        minutes = 0

        @classmethod
        def monotonic(cls):
            return 60.0 * cls.minutes

    monkeypatch.setattr(spikes, "time", Clock)
    return Clock


@pytest.fixture(autouse=True)
def detectors_are_removed(monkeypatch):
    """A process has one for its whole life, but other tests' collectives must not meet it."""
    monkeypatch.setattr(norms.NormDetector, "_library", None)
    yield
    if norms.NormDetector._library is not None:
        norms.NormDetector._library._destroy()


class Training:
    def __init__(self, detector, dtype=torch.float32):
        layers = [torch.nn.Linear(8, 8) for _ in range(4)]
        self.model = torch.nn.Sequential(*layers).to("npu", dtype)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.detector, self.dtype = detector, dtype

    def run(self, steps=1, spike=None, layer=0):
        """A spike multiplies one layer's gradient, and is not applied to the weights."""
        for _ in range(steps):
            self.optimizer.zero_grad()
            x, target = torch.randn(2, 16, 8, device="npu", dtype=self.dtype)
            loss = (self.model(x) - target).square().mean()
            weight = list(self.model.parameters())[2 * layer]
            with weight.register_hook(lambda grad: grad * (spike or 1)):
                loss.backward()
            if spike is None:
                self.optimizer.step()
        torch.npu.synchronize()
        self.detector._sampler.judge_arrived()


def test_calm_steps_report_nothing_and_a_spike_is_reported(reports):
    training = Training(spikes.SpikeDetector(settings.Config(enable=True)))
    training.run(1000)
    training.run(spike=1e5, layer=1)  # Every third weight is watched.
    training.run(spike=30)
    assert not reports.messages
    training.run(spike=1e5, layer=3)
    (message,) = reports.messages
    assert message.startswith("[Event][") and "[Rank 0]" in message
    assert "grad-norm spike in 3_backward" in message and "sample 1003" in message
    assert not torch.nn.modules.module._global_forward_pre_hooks


@pytest.mark.parametrize("detector", [spikes.SpikeDetector, norms.NormDetector])
def test_the_host_does_not_wait(detector):
    training = Training(detector(settings.Config() if detector is spikes.SpikeDetector else 1))
    training.run(2)
    torch.npu.set_sync_debug_mode("error")
    try:
        training.model(torch.ones(4, 8, device="npu")).sum().backward()
    finally:
        torch.npu.set_sync_debug_mode("default")


def test_cooldown_strikes_and_checksum_period(reports, clock, monkeypatch):
    config = settings.Config(with_checksum=True, strikes_window=30)
    training = Training(spikes.SpikeDetector(config), torch.bfloat16)
    matmul = torch.matmul

    def faulty(a, b):
        return matmul(a, b) + 1000

    monkeypatch.setattr(torch, "matmul", faulty)
    for clock.minutes, events in ((0, 1), (4, 1), (40, 2), (50, 3)):
        training.run(spike=math.nan)
        assert [record.levelname for record in reports.records] == ["INFO"] * events
    assert torch.matmul is faulty
    clock.minutes = 60
    training.run(spike=math.inf)
    assert reports.messages[-1].startswith("[Warning]")
    assert reports.messages[-1].count("[Event]") == 3

    clock.minutes = 61
    training.run()
    a = torch.randn(8, 8, device="npu", dtype=torch.bfloat16)
    assert torch.matmul(a, a).equal(a @ a)
    clock.minutes = 66
    training.run()
    assert torch.matmul is faulty and "Matmul checksum" in reports.messages[-1]


def test_float16_turns_it_off(reports):
    training = Training(spikes.SpikeDetector(settings.Config()), torch.float16)
    with pytest.warns(UserWarning, match="float16"):
        training.run(spike=math.nan)
    assert not reports.messages


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@given(row=st.integers(0, 31), column=st.integers(0, 47), bit=st.integers(3, 7))
def test_a_flipped_exponent_bit_fails_the_checksum(dtype, row, column, bit):
    torch.manual_seed(0)
    a, b = (torch.randn(shape).to("npu", dtype) for shape in ((32, 64), (64, 48)))
    right = a @ b
    assert not torch_npu.matmul_checksum(a, b, right.clone())
    c = right.cpu()
    as_bits, fraction = (torch.int16, 7) if dtype == torch.bfloat16 else (torch.int32, 23)
    c.view(as_bits)[row, column] ^= 1 << (fraction + bit)
    # A value that shrinks to nothing is seen only if it was more than the row's rounding.
    rounding = 5 * 2**-8 * right[row].abs().sum().item()
    assume(not abs(c[row, column].item() - right[row, column].item()) < 1.2 * rounding)
    c = c.npu()
    failed = torch_npu.matmul_checksum(a, b, c)
    assert (failed.device, failed.dtype, failed.shape) == (c.device, torch.bool, ())
    assert failed and c.equal(right)


def test_checksum_edges():
    a, b = torch.randn(2, 3, 5, 5, device="npu")
    for poison in (math.inf, math.nan):
        c = a @ b
        c[1, 2, 3] = poison
        assert torch_npu.matmul_checksum(a, b, c)
    a[0, 0, 0] = math.nan
    assert not torch_npu.matmul_checksum(a, b, a @ b)
    with pytest.raises(TypeError, match=r"(?s)b must be an npu tensor.*ERR00001"):
        torch_npu.matmul_checksum(a, b.cpu(), a)
    with pytest.raises(ValueError, match=r"c \[5, 5\]"):
        torch_npu.matmul_checksum(a, b, a[0])


@pytest.mark.parametrize("mode", [1, 2, 3])
def test_norm_modes(reports, mode):
    training = Training(norms.NormDetector(mode))
    training.run(110)
    assert len(reports.messages) == (110 if mode == 3 else 0)
    if mode == 1:
        training.run(spike=1e9)
    else:
        with pytest.raises(RuntimeError, match=r"gradient of 0\.weight"):
            training.run(spike=1e9)
    assert reports.records[-1].levelname == "ERROR"


def test_collectives_are_checked_in_backward_passes(reports, tmp_path):
    training = Training(norms.NormDetector(1))
    dist.init_process_group("hccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        training.model = torch.nn.parallel.DistributedDataParallel(training.model)
        training.run(2)
        dist.all_reduce(torch.full((4,), math.inf, device="npu"))
        training.run()
        assert not reports.messages
        training.model.module[2].weight.register_hook(lambda grad: grad * 1e12)
        training.run()
    finally:
        dist.destroy_process_group()
    (message,) = reports.messages
    assert "corruption in allreduce of the group" in message


def test_ranks_hear_of_each_others_findings(reports, monkeypatch):
    store, first, second = dist.HashStore(), board.Board(), board.Board()
    monkeypatch.setattr(board, "_store", lambda: store)
    monkeypatch.setattr(dist, "get_rank", lambda: 1)
    second.publish(logging.WARNING, "from rank 1", strike=True)
    assert second.confer() and reports.messages == ["from rank 1"]
    monkeypatch.setattr(dist, "get_rank", lambda: 0)
    assert [first.confer(), first.confer()] == [True, False]
    assert [(r.levelname, r.message) for r in reports.records] == [("WARNING", "from rank 1")] * 2


def test_operator_keeps_its_state_in_tensors():
    state, step = torch.zeros(3, device="npu"), torch.zeros(1, dtype=torch.int64, device="npu")

    def level(value):
        val = torch.tensor([value], device="npu")
        return torch_npu._npu_silent_check_v2(val, val, state, step, 2, 1e6, 50, 1e4, 5, 1).item()

    assert [*map(level, (1.0, 2.0, 3.0, 20.0, 2000.0, 2e4))] == [0, 0, 0, 2, 1, 2]
    assert (state.tolist(), step.item()) == ([2e4, 1, 2e4], 6)
    assert level(math.nan) == 1 and state[1:].tolist() == [1, 2e4]


def test_register_asd_hook(reports, monkeypatch):
    monkeypatch.setattr(_asd_detector, "_loss_scale", None)
    weight = torch.ones(3)

    def reported(gradient, dtype=torch.float16):
        reports.clear()
        x = torch.ones(4, device="npu", dtype=dtype, requires_grad=True)
        asd_detector.register_asd_hook(x, weight)
        x.backward(torch.full_like(x, gradient))
        torch.npu.synchronize()
        _asd_detector._sampler().judge_arrived()
        return [record.levelname for record in reports.records]

    assert (reported(1, torch.float32), reported(1e7, torch.float32)) == ([], ["ERROR"])
    assert not reported(6e4)
    torch_npu.utils.set_asd_loss_scale(1024)
    assert not reported(6e4)
    torch_npu.utils.set_asd_loss_scale(2)
    assert reported(6e4) == ["WARNING"]
    with pytest.raises(ValueError, match="ERR00003"):
        torch_npu.utils.set_asd_loss_scale(0)


def test_settings(monkeypatch):
    monkeypatch.setenv("NPU_ASD_CONFIG", "enable:true, cooldown:7,upper_thresh1:2,")
    with pytest.warns(UserWarning, match="upper_thresh1 must be an integer of at least 3"):
        assert settings.config() == settings.Config(enable=True, cooldown=7)
    monkeypatch.setenv("NPU_ASD_UPPER_THRESH", "50,1")
    monkeypatch.setenv("NPU_ASD_SIGMA_THRESH", "5,50")
    with pytest.warns(UserWarning, match="larger first"):
        assert settings.thresholds() == settings.Thresholds(upper=(50, 3))
    for variable, text, read in (
        ("NPU_ASD_CONFIG", "enable:yes", settings.config),
        ("NPU_ASD_ENABLE", "4", settings.mode),
    ):
        monkeypatch.setenv(variable, text)
        with pytest.raises(ValueError, match=f"(?s){variable}.*ERR00003"):
            read()


def test_step_log(tmp_path, monkeypatch):
    monkeypatch.setattr(_step_log, "MAX_BYTES", 250)
    for name in ("perf_pt_1_0.log", "perf_pt_1_1.log"):
        (tmp_path / name).touch()
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()).npu()
    x = torch.ones(2, device="npu")
    with _step_log.StepLog(str(tmp_path)).hook:
        for _ in range(6):
            torch.nn.MSELoss()(model[1](model(x)), x)
    name = f"perf_pt_{os.getpid()}_0.log"
    assert {path.name for path in tmp_path.iterdir()} == {name, f"{name}.1", "perf_pt_1_1.log"}
    times = []
    for path in (tmp_path / f"{name}.1", tmp_path / name):
        lines = path.read_text().splitlines()
        assert lines[0].startswith("[LOCALUUID]:") and lines[1] == "[FRAMEWORK]:PyTorch"
        assert not stat.S_IMODE(path.stat().st_mode) & ~0o640
        times += [line.removeprefix("[STEPTIME]:").split(",") for line in lines[3:]]
    assert len(times) == 5
    assert [start for start, _ in times[1:]] == [end for _, end in times[:-1]]
    with pytest.raises(RuntimeError, match=r"(?s)PERF_DUMP_PATH.*ERR00003"):
        _step_log.StepLog("relative")


def test_variables_switch_them_on(tmp_path):
    done = run_python(
        """
        model = torch.nn.Linear(4, 4).npu()
        for scale in (1, 1, float("nan")):
            (model(torch.ones(4).npu()) * scale).sum().backward()
        """,
        NPU_ASD_CONFIG="enable:true",
        NPU_ASD_ENABLE="2",  # Would raise, but the other has precedence.
        PERF_DUMP_CONFIG="enable:true",
        PERF_DUMP_PATH=tmp_path,
    )
    assert done.stderr.count("grad-norm spike") == 1
    (log,) = tmp_path.iterdir()
    assert log.read_text().count("[STEPTIME]") == 2


def test_an_error_that_arrives_after_the_last_step_fails_the_process():
    done = run_python(
        """
        from torch_npu._silent_check.sampler import Sampler
        def judge(norm):
            if norm > 2:
                raise RuntimeError(f"a norm of {norm}")
        sampler, x = Sampler(1), torch.ones(3, device="npu")
        sampler.judge_arrived, judge_arrived = lambda: None, sampler.judge_arrived
        sampler.measure([(x, judge)])
        sampler.judge_arrived = judge_arrived
        """,
        check=False,
    )
    assert done.returncode == 1 and "a norm of 3" in done.stderr
