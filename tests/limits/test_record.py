"""`anynpu record`, with anynpu standing in for the real chip."""

import json
import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anynpu import _cli
from anynpu._record import script
from support import ROOT, run_process
from torch_npu import _C

PROFILE = """anynpu-profile 1
chip Ascend910B4
cann 9.9
cumprod accepts float32 bool
hypot accepts float32
sign accepts int8
sign refuses float16
sort refuses float32
sort accepts float64
tan falls-back float32
tanh crashes float32
end
"""


def outcomes(expressions, **variables):
    done = run_process(
        ROOT / "tests/limits/outcomes.py", json.dumps(list(expressions)), **variables
    )
    return dict(zip(expressions, done.stdout.splitlines(), strict=True))


@pytest.fixture
def recorder(tmp_path):
    assert _cli.main(["record", str(tmp_path / "record.py")]) == 0
    return tmp_path / "record.py"


def test_the_script_needs_nothing_of_anynpu_and_overwrites_nothing(recorder, capsys):
    assert not re.search(r"(import|from) anynpu\b(?!')", recorder.read_text())
    recorder.write_text("mine")
    assert _cli.main(["record", str(recorder)]) == 1
    assert "exists" in capsys.readouterr().err and recorder.read_text() == "mine"


def test_one_chip_is_recorded_and_replayed_on_another(recorder, tmp_path):
    profile = tmp_path / "310p.profile"
    only = "cast,cat,hypot,index_put:mask-index,silu"
    done = run_process(recorder, profile, "--only", only, ANYNPU_CHIP="310P")
    assert "[5/5" in done.stderr and sorted(tmp_path.iterdir()) == [profile, recorder]
    assert profile.read_text().startswith("anynpu-profile 1\nchip Ascend310P3\ncann ")

    calls = {
        "F.silu(t(torch.bfloat16, 2))": "refuse operator-dtype",
        "F.silu(t(torch.float64, 2))": "accept",
        "torch.cat([t(torch.uint64, 2)] * 2)": "accept",
        "t(torch.float8_e5m2, 2).float()": "refuse cast-dtype",
        "(x := t(torch.half, 2)).index_put([x > 0], x)": "refuse missing-operator",
        "t(torch.float32, 2).hypot(t(torch.float32, 2))": "warn cpu-fallback",
        "t(torch.bfloat16, 2).exp()": "accept",  # Not recorded, so as on A2.
    }
    assert outcomes(calls, ANYNPU_CHIP="A2", ANYNPU_PROFILE=profile) == calls


def test_a_profile_overrides_the_table_and_names_the_chip(tmp_path):
    (tmp_path / "p").write_text(PROFILE)
    calls = {
        "t(torch.bool, 2).cumprod(0)": "accept",
        "t(torch.float32, 2).hypot(t(torch.float32, 2))": "accept",
        "t(torch.int8, 2).sign()": "accept",
        "t(torch.float16, 2).sign_()": "refuse operator-dtype",
        "t(torch.uint8, 2).sign()": "warn unlisted-call",
        "t(torch.float32, 2).sort()": "refuse operator-dtype",
        "t(torch.float64, 2).sort(stable=True)": "refuse operator-dtype",
        "t(torch.float32, 2).tan()": "warn cpu-fallback",
        "t(torch.float32, 2).tanh()": "refuse missing-operator",
        "{'Ascend910B4': 0}[torch.npu.get_device_name()]": "accept",
    }
    assert outcomes(calls, ANYNPU_CHIP=None, ANYNPU_PROFILE=tmp_path / "p") == calls


def test_the_differences_from_the_table(tmp_path):
    (tmp_path / "p").write_text(PROFILE)
    done = run_process("-m", "anynpu", "record", "--diff", ANYNPU_PROFILE=tmp_path / "p")
    *rows, total = [re.split("  +", line) for line in done.stdout.splitlines()]
    assert rows[:5] == [
        ["operator", "table", "profile", "dtypes"],
        ["cumprod", "refuses", "accepts", "bool"],
        ["hypot", "runs on the CPU", "accepts", "float32"],
        ["sign", "warns", "accepts", "int8"],
        ["sign", "accepts", "refuses", "float16"],
    ]
    assert total[0].startswith("8 of 9 calls on Ascend910B4 with CANN 9.9 differ")


# Stands in for the script's worker, which a chip may treat like this.
UNRELIABLE_WORKER = """
import os, signal, sys, time
print("chip Ascend910B3\\tcann 1", flush=True)
for line in sys.stdin:
    name, dtype = line.split()
    if dtype == "int8":
        os.kill(os.getpid(), signal.SIGKILL)
    if dtype == "int16":
        time.sleep(60)
    if (name, dtype) == ("neg", "bool") and "STOP" in os.environ:
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(60)
    print("refuses broken" if dtype == "int32" else os.environ["ANSWER"], flush=True)
"""


def test_a_recording_survives_crashes_and_hangs_and_can_be_resumed(recorder, tmp_path):
    real = "        work(options.device)\n"
    recorder.write_text(
        recorder.read_text().replace(real, f"        exec({UNRELIABLE_WORKER!r})\n")
    )
    profile = tmp_path / "p"
    command = (recorder, profile, "--only", "abs,neg", "--timeout", 1)
    stopped = run_process(*command, check=False, STOP=1, ANSWER="accepts")
    assert stopped.returncode == 1 and "goes on from here" in stopped.stderr
    with open(f"{profile}.partial", "a") as journal:
        journal.write("neg acce")
    run_process(*command, ANSWER="falls-back")

    seen = _C._read_profile(os.fsencode(profile))["operators"]
    assert seen["abs"]["refuses"] == seen["neg"]["refuses"] == ["int8", "int16", "int32"]
    assert "bool" in seen["abs"]["accepts"] and "bool" in seen["neg"]["falls-back"]
    assert "int64" in seen["neg"]["accepts"]


def test_a_recording_is_not_resumed_on_another_chip(tmp_path):
    (tmp_path / "journal").write_text("anynpu-profile 1\nchip Ascend310P3\nabs accepts bool\n")
    with pytest.raises(SystemExit, match="another chip"):
        script.resume(tmp_path / "journal", ["chip Ascend910B3"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b'{"chip": "A2"}', "line 1: a profile is UTF-8 text that starts with"),
        (PROFILE.encode("utf-16"), "UTF-8"),
        (PROFILE.replace("profile 1", "profile 2").encode(), "its version is '2'"),
        (PROFILE.replace("end\n", "").encode(), "cut short"),
        ((PROFILE * 2).encode(), "line 13: there is more after"),
        (PROFILE.replace("chip Ascend910B4", "").encode(), "names the chip"),
        (PROFILE.replace("int8", "int7").encode(), "line 6: 'int7' is not a dtype"),
        (PROFILE.replace("crashes", "breaks").encode(), "line 11: expected accepts"),
        (PROFILE.replace("float16", "int8").encode(), "sign has two outcomes for int8"),
        (b"#" * 2**21, "larger than 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_profile_is_refused_with_its_cause(tmp_path, content, cause):
    (tmp_path / "p").write_bytes(content)
    with pytest.raises(RuntimeError, match=f"is not a usable profile: .*{cause}"):
        _C._read_profile(os.fsencode(tmp_path / "p"))


def test_a_profile_that_cannot_be_read_stops_the_program(tmp_path):
    done = run_process("-m", "anynpu", "check", __file__, check=False, ANYNPU_PROFILE=tmp_path)
    assert done.returncode == 2
    assert f"ANYNPU_PROFILE='{tmp_path}' is not a usable profile: it cannot be read" in done.stderr


def test_a_profile_as_an_editor_saves_it(tmp_path):
    (tmp_path / "plain").write_text(PROFILE)
    edited = "# Notes: \u6607\u817e\n\n" + PROFILE.replace(" ", " \t ").replace("\n", " \n")
    (tmp_path / "edited").write_text(edited.rstrip(), encoding="utf-8-sig", newline="\r\n")
    plain, edited = (_C._read_profile(os.fsencode(tmp_path / name)) for name in ("plain", "edited"))
    assert edited == plain


@given(at=st.integers(0, len(PROFILE)), cut=st.integers(0, 9), added=st.binary(max_size=4))
def test_a_damaged_profile_is_read_or_refused(tmp_path_factory, at, cut, added):
    path = tmp_path_factory.getbasetemp() / "damaged.profile"
    path.write_bytes(PROFILE.encode()[:at] + added + PROFILE.encode()[at + cut :])
    try:
        assert _C._read_profile(os.fsencode(path))["chip"]
    except RuntimeError as error:
        assert "is not a usable profile" in str(error)
