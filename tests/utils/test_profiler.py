"""torch_npu.profiler, mstx, dynamic profiling and utils.profiler."""

import csv
import gc
import gzip
import itertools
import json
import threading
import time
import warnings
from decimal import Decimal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_npu
from support import ENGINE, LONG_SLEEP
from torch_npu import profiler
from torch_npu.npu import mstx
from torch_npu.profiler import ProfilerActivity, dynamic_profile
from torch_npu.utils.profiler import Profile


class Output:
    def __init__(self, parent):
        (self.folder,) = parent.glob("*_ascend_pt")
        self.files = self.folder / "ASCEND_PROFILER_OUTPUT"

    def table(self, name):
        with (self.files / f"{name}.csv").open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    def column(self, name, column):
        return [row[column] for row in self.table(name)]

    def events(self, **wanted):
        events = json.loads((self.files / "trace_view.json").read_text())
        return [event for event in events if wanted.items() <= event.items()]


def profiled(parent, work, **options):
    with profiler.profile(on_trace_ready=profiler.tensorboard_trace_handler(parent), **options):
        work()
    return Output(parent)


@pytest.fixture
def x():
    return torch.randn(64, 64, device="npu")


def test_folder_layout_and_notice(tmp_path, x, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    handler = profiler.tensorboard_trace_handler(tmp_path, "worker")
    with profiler.profile(on_trace_ready=handler, custom_trace_id_callback=lambda: "mine") as prof:
        x @ x
        prof.add_metadata("text", 'a "b"')
        prof.add_metadata_json("list", "[1, 2]")
    out = Output(tmp_path)
    assert out.folder.name.startswith("worker_")
    assert (out.folder / "FRAMEWORK").is_dir() and list(out.folder.glob("PROF_*"))
    metadata = json.loads((out.folder / "profiler_metadata.json").read_text())
    assert metadata == {"text": 'a "b"', "list": [1, 2], "trace_id": prof.get_trace_id()}
    assert prof.get_trace_id() == "mine"
    notice = json.loads((out.folder / "profiler_info_3.json").read_text())["notice"]
    assert "not Ascend's" in notice and notice in (out.files / "README.txt").read_text()
    assert out.events(name="process_labels")[0]["args"]["labels"] == notice
    processor = "GPU" if ENGINE == "cuda" else "CPU"
    assert set(out.column("kernel_details", "Accelerator Core")) == {processor}
    assert not hasattr(prof, "key_averages")


@pytest.mark.parametrize("side_stream", [False, True])
def test_each_operator_appears_once_and_leads_to_its_kernels(tmp_path, x, side_stream):
    target, gamma = torch.empty_like(x), x[0].clone().requires_grad_()
    torch.npu.synchronize()

    def work():
        with torch.npu.stream(torch.npu.Stream() if side_stream else None):
            torch.mm(x, x)
            target.copy_(x)
            torch.cumsum(x, 0)
            torch_npu.npu_rms_norm(x, gamma)

    out = profiled(tmp_path, work, record_shapes=True, with_flops=True)
    names = out.column("operator_details", "Name")
    for name in ("aten::mm", "aten::copy_", "aten::cumsum", "npu::npu_rms_norm"):
        assert names.count(name) == 1, names
    assert not [name for name in names if "anynpu" in name or "resolve_conj" in name]
    kernels = out.table("kernel_details")
    types = [kind for kind, _ in itertools.groupby(row["Type"] for row in kernels)]
    assert types == ["mm", "copy_", "cumsum", "npu_rms_norm"]
    assert kernels[0]["Input Shapes"] == "64,64;64,64"

    (mm,) = out.events(cat="cpu_op", name="aten::mm")
    assert isinstance(mm["ts"], str) and mm["args"]["flops"] == 2 * 64**3
    assert all(int(float(e["ts"]) * 1000) == Decimal(e["ts"]) * 1000 for e in out.events(ph="X"))
    flow = out.events(ph="s", ts=mm["ts"], tid=mm["tid"])[0]
    (arrival,) = out.events(ph="f", id=flow["id"], name="torch_to_npu")
    assert out.events(cat="kernel", ts=arrival["ts"], tid=arrival["tid"])
    (row,) = (row for row in out.table("operator_details") if row["Name"] == "aten::mm")
    own = sum(Decimal(kernel["Duration(us)"]) for kernel in kernels if kernel["Type"] == "mm")
    assert Decimal(row["Device Total Duration(us)"]) == own > 0
    assert sum(map(float, out.column("op_statistic", "Ratio(%)"))) == pytest.approx(100, abs=0.1)


def test_kernels_have_the_time_and_device_at_which_they_ran(tmp_path):
    x = torch.ones(8, device="npu:1")
    (x + x).cpu()

    def work():
        with torch.npu.stream(torch.npu.Stream(1)):
            torch.npu._sleep(LONG_SLEEP)
            x + x

    out = profiled(tmp_path, work)
    (launch,) = out.events(cat="cpu_op", name="aten::add")
    (kernel,) = (row for row in out.table("kernel_details") if row["Type"] == "add")
    assert kernel["Device_id"] == "1"
    assert Decimal(kernel["Start Time(us)"]) - Decimal(launch["ts"]) > 50_000


def test_a_graph_is_timed_when_it_is_replayed(tmp_path, x):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        x.sin()
    assert set(profiled(tmp_path, graph.replay).column("kernel_details", "Type")) == {
        "NPUGraph.replay"
    }


def test_names_stay_text(tmp_path, x):
    plain = ['quote " and \\ slash', "a,b\nc", "层 😀", "</script>"]
    formulas = ["=1+1", "@SUM(A1)", "-2", "+3", "\t=4", " =5"]

    def work():
        for name in plain + formulas:
            with torch.profiler.record_function(name):
                x + x

    out = profiled(tmp_path, work)
    assert {event["name"] for event in out.events(cat="cpu_op")} >= {*plain, *formulas}
    in_table = set(out.column("operator_details", "Name"))
    assert in_table >= {*plain, *(f"'{name}" for name in formulas)}
    assert in_table.isdisjoint(formulas)


@given(*(st.integers(least, 3) for least in (0, 1, 1, 0, 0, 0)))
def test_schedule_is_pytorchs(wait, active, warmup, repeat, skip_first, skip_first_wait):
    ours = profiler.schedule(wait, active, warmup, repeat, skip_first, skip_first_wait)
    theirs = torch.profiler.schedule(**vars(ours))
    assert [*map(ours, range(40))] == [*map(theirs, range(40))]


def test_scheduled_cycles(tmp_path, x):
    schedule = profiler.schedule(wait=1, warmup=1, active=2, repeat=3)
    handler = profiler.tensorboard_trace_handler(tmp_path)
    with profiler.profile(schedule=schedule, on_trace_ready=handler) as prof:
        for step in range(9):  # It ends in the third warm-up.
            if step == 1:  # Work that is still queued when the recording starts must not count.
                torch.npu._sleep(100_000_000)
            x + x
            prof.step()
    steps = []
    for folder in sorted(tmp_path.iterdir()):
        for name, column in (("kernel_details", "Step Id"), ("step_trace_time", "Step")):
            with (folder / "ASCEND_PROFILER_OUTPUT" / f"{name}.csv").open() as file:
                steps.append([row[column] for row in csv.DictReader(file)])
    assert steps == [["2", "3"]] * 2 + [["6", "7"]] * 2
    assert not torch.autograd._profiler_enabled()


@pytest.mark.parametrize(
    ("activity", "has", "lacks"),
    [
        (ProfilerActivity.CPU, "operator_details", "kernel_details"),
        (ProfilerActivity.NPU, "kernel_details", "operator_details"),
    ],
)
def test_activities_choose_the_files(tmp_path, x, activity, has, lacks):
    out = profiled(tmp_path, lambda: x + x, activities=[activity])
    assert out.table(has) and not (out.files / f"{lacks}.csv").exists()
    assert not out.events(cat="async_npu")


def test_memory(tmp_path):
    kept = []

    def work():
        torch.empty(2**20, dtype=torch.uint8, device="npu")
        kept.append(torch.empty(2**21, dtype=torch.uint8, device="npu"))

    gc.collect()
    before = torch.npu.memory_allocated()
    out = profiled(tmp_path, work, profile_memory=True)
    freed, alive = out.table("operator_memory")
    assert (freed["Name"], float(freed["Size(KB)"])) == ("aten::empty", 1024.5)
    assert freed["Release Time(us)"] and not alive["Release Time(us)"]
    totals = [float(total) * 2**20 for total in out.column("memory_record", "Total Allocated(MB)")]
    assert totals == [before + 2**20 + 512, before, torch.npu.memory_allocated()]


def test_memory_tables_name_the_stream_and_the_active_bytes(tmp_path):
    stream = torch.npu.Stream()
    with torch.npu.stream(stream):
        out = profiled(tmp_path, lambda: torch.empty(2**20, device="npu"), profile_memory=True)
    (block,) = out.table("operator_memory")
    assert int(block["Stream Ptr"]) == stream.npu_stream
    for row in out.table("memory_record"):
        totals = [float(row[f"Total {kind}(MB)"]) for kind in ("Allocated", "Active")]
        assert totals == sorted(totals)
    assert float(block["Allocation Total Active(MB)"]) >= 4


@pytest.mark.filterwarnings("ignore:The profiler option aic_metrics")
def test_level_1_adds_columns_and_the_calls_of_the_host(tmp_path, x):
    config = profiler._ExperimentalConfig(profiler_level=profiler.ProfilerLevel.Level1)
    out = profiled(tmp_path / "1", lambda: [x + x, x * x, x + x], experimental_config=config)
    kernels = out.table("kernel_details")
    assert [(row["Task ID"], row["Stream ID"]) for row in kernels] == [(i, "0") for i in "012"]
    assert kernels[0]["Output Formats"] == "N/A"
    calls = {row["API Name"]: row for row in out.table("api_statistic")}
    assert {name: row["Count"] for name, row in calls.items()} == {
        "aten::add": "2",
        "aten::mul": "1",
    }
    least, most, total = (float(calls["aten::add"][f"{key}(us)"]) for key in ("Min", "Max", "Time"))
    assert least + most == pytest.approx(total)
    assert float(calls["aten::add"]["Variance"]) == pytest.approx((most - least) ** 2 / 4, abs=1e-3)
    assert not (profiled(tmp_path / "0", lambda: x + x).files / "api_statistic.csv").exists()


def test_a_step_is_prepared_until_its_first_kernel(tmp_path, x):
    handler, schedule = (
        profiler.tensorboard_trace_handler(tmp_path),
        profiler.schedule(0, 1, warmup=1),
    )
    with profiler.profile(schedule=schedule, on_trace_ready=handler) as prof:
        for _ in range(2):
            time.sleep(0.02)
            x + x
            prof.step()
    (row,) = Output(tmp_path).table("step_trace_time")
    assert float(row["Preparing"]) > 15_000 and float(row["Bubble"]) == 0


def test_stacks_and_exports(tmp_path, x):
    model = torch.nn.Linear(64, 64).npu()
    with profiler.profile(with_stack=True, record_shapes=True, profile_memory=True) as prof:
        model(x).sum().backward()
    for metric in ("self_cpu_time_total", "self_npu_time_total"):
        prof.export_stacks(tmp_path / "stacks", metric)
        lines = [line.split(" ") for line in (tmp_path / "stacks").read_text().splitlines()]
        assert all(int(time) > 0 for _, time in lines)
        assert any("Linear_0" in stack and stack.endswith(";aten::addmm") for stack, _ in lines)
    prof.export_chrome_trace(tmp_path / "new" / "trace.json.gz")
    events = json.loads(gzip.decompress((tmp_path / "new" / "trace.json.gz").read_bytes()))
    assert {"python_function", "cpu_op", "kernel"} <= {event.get("cat") for event in events}
    assert "AddmmBackward0" in {event["name"] for event in events}
    prof.export_memory_timeline(tmp_path / "memory.json")
    _, sizes = json.loads((tmp_path / "memory.json").read_text())
    assert max(map(sum, sizes)) >= 3 * x.nbytes


@pytest.mark.parametrize("with_stack", [False, True])
def test_a_range_has_the_device_time_of_its_operators(tmp_path, x, with_stack):
    def work():
        with torch.profiler.record_function("block"):
            x @ x
        x + x

    out = profiled(tmp_path, work, with_stack=with_stack)
    rows = {row["Name"]: row for row in out.table("operator_details")}
    total = "Device Total Duration(us)"
    assert rows["block"][total] == rows["aten::mm"][total] != "0.000"
    assert ("work" in rows["aten::mm"]["Call Stack"]) == with_stack


def test_mstx_and_collections(tmp_path, x):
    @mstx.annotate()
    def decorated():
        assert [mstx.range_push("outer"), mstx.range_push("inner")] == [0, 1]
        assert [mstx.range_pop(), mstx.range_pop(), mstx.range_pop()] == [1, 0, -1]

    def work():
        decorated()
        mstx.mark("hidden", domain="other")
        mstx.mark("point")
        with torch.npu.stream(stream := torch.npu.Stream()), mstx.annotate("asleep", stream):
            torch.npu._sleep(50_000_000)
        gc.collect(0)

    config = profiler._ExperimentalConfig(
        mstx=True, mstx_domain_exclude=["other"], gc_detect_threshold=0
    )
    out = profiled(tmp_path / "on", work, experimental_config=config)
    begun = out.events(cat="mstx", ph="b")
    assert {e["name"] for e in begun} == {"decorated", "outer", "inner", "point", "asleep", "GC"}
    (start,) = (event for event in begun if "stream" in event["args"])
    (end,) = out.events(cat="mstx", ph="e", id=start["id"])
    assert Decimal(end["ts"]) - Decimal(start["ts"]) > 45_000
    assert not profiled(tmp_path / "off", work).events(cat="mstx")
    with pytest.warns(UserWarning, match="mstx"):
        assert (mstx.range_start(""), mstx.range_push("a", stream=1)) == (0, -1)


def test_child_thread(tmp_path, x):
    def child():
        profiler.profile.enable_profiler_in_child_thread()
        x.sin()
        profiler.profile.disable_profiler_in_child_thread()

    def work():
        (thread := threading.Thread(target=child)).start()
        thread.join()

    assert "aten::sin" in profiled(tmp_path, work).column("operator_details", "Name")


def test_analysis_can_come_later(tmp_path, x, monkeypatch, capsys):
    monkeypatch.setenv("ASCEND_WORK_PATH", str(tmp_path))
    with profiler.profile(on_trace_ready=profiler.tensorboard_trace_handler(analyse_flag=False)):
        x @ x
    out = Output(tmp_path / "profiling_data")
    assert not out.files.exists()
    profiler.profiler.analyse(tmp_path / "profiling_data")
    assert "mm" in out.column("kernel_details", "Type")

    raw = out.folder / "FRAMEWORK" / "host.json"
    raw.write_text(raw.read_text().replace('"format_version": 1', '"format_version": 99'))
    profiler.profiler.analyse(out.folder)
    assert "format version 99" in capsys.readouterr().out


def test_mistakes_do_not_end_the_job(tmp_path, x, capsys):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="record_shapes must be a bool"):
        outer = profiler.profile(
            record_shapes="yes",
            on_trace_ready=profiler.tensorboard_trace_handler(tmp_path / "file"),
        )
    with outer, profiler.profile():
        x + x
    outer.export_stacks(tmp_path / "stacks")
    printed = capsys.readouterr().out
    for cause in ("another profiler is running", "File exists", "needs with_stack=True"):
        assert cause in printed
    with pytest.warns(UserWarning, match="l2_cache has no effect"):
        profiler._ExperimentalConfig(l2_cache=True)
    assert profiled(tmp_path, lambda: x + x).table("kernel_details")


def test_pytorchs_own_profiler_times_the_device(x):
    with torch.autograd.profiler.profile(use_device="npu") as prof:
        x @ x
    (mm,) = (average for average in prof.key_averages() if average.key == "aten::mm")
    assert mm.device_time_total > 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_dynamic_profile_follows_its_file(tmp_path, x, monkeypatch, capsys, encoding):
    monkeypatch.setattr(dynamic_profile, "_state", None)
    dynamic_profile.init(tmp_path)
    file = tmp_path / "profiler_config.json"
    settings = json.loads(file.read_text())
    dynamic_profile.set_state({"cur_step": 100})
    file.write_text("{,")
    dynamic_profile.step()
    assert "line 1, column 2" in capsys.readouterr().out
    settings |= {"prof_dir": str(tmp_path), "start_step": 103, "active": 2, "analyse": True}
    file.write_text(json.dumps(settings), encoding)
    for _ in range(8):
        x + x
        dynamic_profile.step()
    assert Output(tmp_path).column("kernel_details", "Step Id") == ["103", "104"]

    file.write_text(json.dumps(settings | {"prof_dir": str(tmp_path / "now"), "active": 1}))
    dynamic_profile.start()
    x + x
    dynamic_profile.step()
    assert Output(tmp_path / "now").column("kernel_details", "Step Id") == ["109"]


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [("TORCH", "torch_prof_*.json"), ("ASCEND_PROFILER", "*/*/trace_view.json")],
)
def test_profile_takes_one_step_and_exits(tmp_path, x, monkeypatch, kind, pattern):
    monkeypatch.setattr(Profile, "_instance", None)
    with pytest.raises(ValueError, match=r"(?s)colour.*ERR04003"):
        Profile(profile_type=kind, colour=1)
    one = Profile(2, tmp_path, kind)
    assert Profile() is one
    with pytest.raises(RuntimeError, match="ERR04005"):
        one.end()
    with pytest.raises(SystemExit):
        for operator in (torch.sin, torch.cos, torch.tan):
            one.start()
            operator(x)
            one.end()
    (trace,) = tmp_path.glob(pattern)
    names = {event["name"] for event in json.loads(trace.read_text())}
    assert names & {"aten::sin", "aten::cos", "aten::tan"} == {"aten::cos"}


def test_the_choices_are_those_that_the_options_take():
    assert profiler.supported_profiler_level() == {"Level0", "Level1", "Level2", "Level_none"}
    assert profiler.supported_export_type() == {profiler.ExportType.Text, profiler.ExportType.Db}
    assert profiler.AiCMetrics.PipeUtilization in profiler.supported_ai_core_metrics()
    assert profiler.supported_activities() == {
        profiler.ProfilerActivity.CPU,
        profiler.ProfilerActivity.NPU,
    }
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        profiler._ExperimentalConfig(
            profiler_level=profiler.ProfilerLevel.Level1,
            aic_metrics=profiler.AiCMetrics.Memory,
            host_sys=[profiler.HostSystem.CPU],
        )
        profiler._ExperimentalConfig(profiler_level="Level3")
    assert ["Level3" in str(w.message) for w in caught if "must be" in str(w.message)] == [True]


def test_a_schedule_gives_pytorchs_actions():
    settings = {"wait": 1, "warmup": 2, "active": 2, "repeat": 2, "skip_first": 1}
    ours, theirs = profiler.schedule(**settings), torch.profiler.schedule(**settings)
    assert [*map(ours, range(14))] == [*map(theirs, range(14))]
    assert ours(5) is profiler.ProfilerAction.RECORD_AND_SAVE


def test_a_singleton_keeps_its_first_object():
    made = torch_npu.utils.profiler.Singleton(list)
    assert made("ab") == ["a", "b"] and made("c") is made()
