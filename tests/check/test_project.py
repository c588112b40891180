"""`anynpu check` in a team's CI: severities, waivers, the baseline, SARIF and `anynpu explain`."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anynpu import _cli
from anynpu._check import config, policy, rules, sarif
from anynpu._check.baseline import Baseline
from anynpu._check.sources import SOURCES
from support import ROOT, run_process

STORED = json.loads((ROOT / "tests/vectors/check-report-1.json").read_text())

# Posts findings as a checked process does, without the seconds that loading PyTorch takes.
POSTER = """
import json, os, pathlib, sys
from anynpu._check import mailbox
notes = {"author": "a", "chip": {"name": "Ascend910B3", "memory_bytes": 1}, "engine": "host"}
found = json.loads(pathlib.Path("found.json").read_text())
mailbox.post(pathlib.Path(os.environ[mailbox.VARIABLE]), notes | {"findings": found, "memory": []})
sys.exit(int(os.environ.get("STATUS", 0)))
"""


def finding(rule, *accesses, line=1, source="f(x)"):
    """Each access is the files of its frames."""
    frame = {"line": line, "function": "step", "source": source}
    return {
        "id": rule,
        "severity": "error",
        "message": "Wrong.",
        "remedy": "Mend it.",
        "evidence": [
            {"what": "seen", "frames": [{"file": str(file), **frame} for file in files]}
            for files in accesses
        ],
        "count": 1,
        "processes": ["rank 0"],
    }


@pytest.fixture
def check(tmp_path, monkeypatch, capfd):
    """Runs the command in a project, on a script that has these findings."""
    monkeypatch.chdir(tmp_path)
    for name in ("ANYNPU_WAIVE", "ANYNPU_RULES", "ANYNPU_ENGINE"):  # The command sets them.
        monkeypatch.setenv(name, "")
    for name in ("a.py", "b.py"):
        (tmp_path / name).write_text(POSTER)

    def run(found, *options, script="a.py"):
        (tmp_path / "found.json").write_text(json.dumps(found))
        return _cli.main(["check", *options, script]), capfd.readouterr().err

    return run


def project(folder, text):
    (folder / "pyproject.toml").write_text("[tool.anynpu.check]\n" + text)
    return config.find(folder)


def test_a_real_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project(tmp_path, 'waive-by-path = {"vendored" = ["max-rank"]}')
    (tmp_path / "vendored").mkdir()
    (tmp_path / "vendored/lib.py").write_text(
        "def step(x):\n    x.view([1] * 9).sum()\n    return x.double()\n"
    )
    (tmp_path / "train.py").write_text(
        "import torch\nfrom vendored.lib import step\nstep(torch.ones(1, device='npu'))\n"
    )
    done = run_process(
        "-m", "anynpu", "check", "--sarif", "r.sarif", "--json", "r.json", "train.py"
    )
    assert "warning[float64-cast]" in done.stderr
    assert "0 errors, 1 warning. 1 finding waived." in done.stderr
    (waived,) = json.loads((tmp_path / "r.json").read_text())["suppressed"]
    assert (waived["id"], waived["by"]) == ("max-rank", "waiver")
    (result,) = json.loads((tmp_path / "r.sarif").read_text())["runs"][0]["results"]
    place = result["locations"][0]["physicalLocation"]
    assert (place["artifactLocation"]["uri"], place["region"]["startLine"]) == (
        "vendored/lib.py",
        3,
    )


def test_pytest_follows_the_project(tmp_path):
    project(tmp_path, 'severity = {cpu-fallback = "error"}\nwaive-by-path = {"*old*" = ["*"]}')
    test = "import torch\ndef test_it():\n    torch.hypot(*torch.ones(2, 2, device='npu'))\n"
    for name in ("test_old.py", "test_new.py"):
        (tmp_path / name).write_text(test)
    done = run_process("-m", "pytest", "--npu-check", "--rootdir", tmp_path, tmp_path, check=False)
    assert re.findall(r"^FAILED \S*(test_\w+)\.py", done.stdout, re.MULTILINE) == ["test_new"]


def test_severities(check, tmp_path):
    found = [finding("float64-cast", [tmp_path / "a.py"])]
    assert check(found)[0] == 0
    project(tmp_path, 'severity = {float64-cast = "error", max-rank = "warning"}')
    status, text = check([finding("max-rank", [tmp_path / "a.py"]), *found])
    assert status == 1 and text.index("error[float64-cast]") < text.index("warning[max-rank]")


@pytest.mark.parametrize(
    ("pattern", "accesses", "waived"),
    [
        ("old", [["old/deep/a.py"]], True),
        ("./old/", [["old/a.py"]], True),
        ("old", [["older/a.py"]], False),
        ("old/**/*.py", [["old/a.py"]], True),
        ("**/a.py", [["a.py"]], True),
        ("peft", [[".venv/lib/site-packages/peft/lora.py", "a.py"]], True),
        ("a.py", [["/usr/lib/dist-packages/peft/lora.py", "a.py"]], True),
        ("old", [["old/a.py"], ["new/a.py"]], False),
        ("old", [["old/a.py"], []], True),
        ("*", [[]], False),
    ],
)
def test_waivers_by_path(tmp_path, pattern, accesses, waived):
    chosen = project(tmp_path, f'waive-by-path = {{"{pattern}" = ["stream-race"]}}')
    files = [[chosen.root / file for file in access] for access in accesses]
    found = [finding(rule, *files) for rule in ("stream-race", "max-rank")]
    counted, _ = policy.judge(found, chosen, Baseline(chosen))
    assert [group["id"] for group in counted] == ["stream-race", "max-rank"][waived:]


def test_the_baseline(check, tmp_path, monkeypatch):
    def at(line, source="f(x)"):
        return finding("max-rank", [tmp_path / "model.py"], line=line, source=source)

    project(tmp_path, 'baseline = "known.json"')
    status, text = check([at(1)])
    assert status == 2 and "--update-baseline" in text
    assert check([at(1), at(2, "g(x)")], "--update-baseline")[0] == 0
    assert check([at(3, "h(x)")], "--update-baseline", script="b.py")[0] == 0
    stored = (tmp_path / "known.json").read_text()
    assert str(tmp_path) not in stored

    status, text = check([at(11), at(12, "g(x)"), at(13, "h(x)")], "--sarif", "r.sarif")
    assert status == 0 and "0 errors, 0 warnings. 3 findings in the baseline." in text
    results = json.loads((tmp_path / "r.sarif").read_text())["runs"][0]["results"]
    assert [result["suppressions"][0]["kind"] for result in results] == ["external"] * 3
    status, text = check([at(1), at(5)])
    assert status == 1 and "model.py:5" in text and "Not seen: 1 finding" in text

    with monkeypatch.context() as patch:
        patch.setenv("STATUS", "3")
        assert check([], "--update-baseline")[0] == 3
    assert (tmp_path / "known.json").read_text() == stored
    assert check([], "--update-baseline")[0] == 0
    assert (check([at(1)])[0], check([at(3, "h(x)")], script="b.py")[0]) == (1, 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("waive = [", "is not TOML"),
        ('wave = ["max-rank"]', "no key 'wave'"),
        ('waive = "max-rank"', "waive must be like"),
        ('waive = ["max_rank"]', "Did you mean 'max-rank'"),
        ("waive-by-path = {old = [1]}", "'old' must be like"),
        ('severity = {max-rank = "fatal"}', '"error" or "warning"'),
        ("baseline = true", "baseline must be like"),
        ('baseline = "pyproject.toml"', "is not a baseline"),
        ('baseline = "found.json"', "is not a baseline"),
        ('baseline = "."', "Is a directory"),
    ],
)
def test_bad_settings_are_refused_before_the_run(check, tmp_path, text, message):
    (tmp_path / "pyproject.toml").write_text("[tool.anynpu.check]\n" + text)
    status, said = check([])
    assert status == 2 and message in said and "errors" not in said


def test_settings_are_found_above_and_as_windows_saves_them(tmp_path):
    text = "[tool.anynpu.check.waive-by-path]\r\n'old\\code' = [\"Max-Rank\"]\r\n"
    (tmp_path / "pyproject.toml").write_bytes(text.encode("utf-8-sig"))
    (inner := tmp_path / "package").mkdir()
    (inner / "pyproject.toml").write_text("[project]\nname = 'inner'\n")
    assert config.find(inner).waivers == {"old/code": ["max-rank"]}
    with pytest.raises(config.ConfigError, match="no table"):
        config.read(inner / "pyproject.toml")


def test_a_stored_report_as_sarif(tmp_path):
    log = json.loads(sarif.render(STORED, config.Config(tmp_path)))
    (run,) = log["runs"]
    (result,) = run["results"]
    assert (log["version"], result["level"]) == ("2.1.0", "error")
    assert run["tool"]["driver"]["rules"][result["ruleIndex"]]["id"] == result["ruleId"]
    places = [one["physicalLocation"] for one in result["relatedLocations"] + result["locations"]]
    assert [place["region"]["startLine"] for place in places] == [8, 10]
    assert places[0]["artifactLocation"] == {"uri": "file:///project/examples/bugs/stream_race.py"}


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text("a {}[]()%#?:\\\x1b\udc80é", max_size=8))
def test_users_text_stays_text_in_sarif(text):
    group = finding("max-rank", [ROOT / f"x{text}"], source=text)
    group["evidence"][0]["what"] = text
    log = json.loads(sarif.render({**STORED, "findings": [group]}, config.Config(ROOT)))
    (result,) = log["runs"][0]["results"]
    message = result["message"]["text"]
    assert message.isprintable() and not re.search(r"\]\(|[{}]", re.sub("{{|}}", "", message))
    uri = result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"]
    assert re.fullmatch(r"[\w%/.-]+", uri, re.ASCII)


def test_explain(capsys):
    assert set(SOURCES) <= set(rules.by_id())
    assert _cli.main(["explain"]) == 0
    listed = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in listed] == list(rules.by_id())
    for name in ("hccl-contiguous", "[chip rule hccl-contiguous]", "error[hccl-contiguous]:"):
        assert _cli.main(["explain", name]) == 0
        text = capsys.readouterr().out
        assert "ProcessGroupHCCL.cpp" in text and "ANYNPU_WAIVE=hccl-contiguous" in text
    assert _cli.main(["explain", "operator-dtype", "aten::expm1_"]) == 0
    text = capsys.readouterr().out
    assert "expm1 takes only" in text and "sglang/pull/29011" in text and "CC BY 4.0" in text
    with pytest.raises(SystemExit, match="2"):
        _cli.main(["explain", "hccl-contigous"])
    assert "Did you mean 'hccl-contiguous'" in capsys.readouterr().err
