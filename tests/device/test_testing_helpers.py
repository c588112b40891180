"""torch_npu.testing. Importing it changes PyTorch's test settings, so it gets its own process."""

import importlib.util
import json

import pytest

from support import run_process

SUITE = """
import os, tempfile, types, unittest, numpy as np, torch, torch_npu
from unittest import mock
from torch_npu.testing import common_distributed as distributed, decorator
from torch_npu.testing import common_methods_invocations as samples, common_utils as utils
from torch_npu.testing.common_distributed import skipIfUnsupportMultiNPU
from torch_npu.testing.decorator import Dtypes, Formats, instantiate_ops_tests, instantiate_tests
from torch_npu.testing.testcase import TestCase, run_tests

@instantiate_tests
class Suite(TestCase):
    def test_devices_and_state(self):
        with mock.patch.dict(os.environ, SET_NPU_DEVICE="1"):
            assert utils.get_npu_device() == utils.set_npu_device() == "npu:1"
        assert torch.npu.current_device() == 1
        torch.npu.set_device(0)
        with utils.freeze_rng_state():
            drawn = torch.rand(3)
        assert torch.rand(3).equal(drawn)
        with torch.autograd.profiler.profile() as profile:
            torch.ones(2).sin()
        assert utils.check_operators_in_prof(["aten::sin"], profile, ["aten::cos"])
        assert not utils.check_operators_in_prof(["aten::cos"], profile)
        assert not utils.check_operators_in_prof([], profile, ["aten::sin"])

    def test_making_tests(self):
        test = Dtypes(torch.half)(lambda self, device, dtype: (device, dtype))
        assert decorator.gen_op_input(None, test, None) == {"dtype": [torch.half]}
        made = type("Made", (), {})
        decorator.gen_ops_testcase(made, test, "t", ["dtype"], [torch.half], None)
        assert made().t_float16() == ("npu", torch.half)
        fed = decorator.feed_data(test, "other", 1, dtype=2)
        assert (fed.__name__, fed(None)) == ("other", (1, 2))

    def test_process_groups(self):
        dist, seen = torch.distributed, []
        with tempfile.TemporaryDirectory() as folder:
            distributed.init_pg("gloo", file_name=folder + "/first")
            assert dist.get_backend() == "gloo"
            dist.destroy_process_group()
            case = types.SimpleNamespace(world_size=1, rank=0, file_name=folder + "/second")
            case.destroy_pg = dist.destroy_process_group
            note = lambda case: seen.append((case.device_type, dist.get_backend()))
            distributed.with_comms(note)(case)
        assert seen == [("npu", "hccl")] and not dist.is_initialized()
        assert distributed.TestSkip(75, "why")._asdict() == {"exit_code": 75, "message": "why"}

    def fails(self, check, *args, **options):
        self.assertRaises(AssertionError, check, *args, **options)

    def test_rtol(self):
        x = torch.ones(20000)
        one_off, three_off = x.clone(), x.clone()
        one_off[0] = three_off[:3] = 2
        self.assertRtolEqual(x.npu(), one_off.numpy())
        self.assertRtolEqual([x * 1e6], [x * 1e6 + 50])
        self.assertRtolEqual(x.half(), x, auto_trans_dtype=True)
        for other in (three_off, x.half(), x[1:], x * float("nan")):
            self.fails(self.assertRtolEqual, x, other)

    def test_equal(self):
        inf = torch.tensor([float("inf")])
        self.assertEqual({"a": [torch.ones(2).npu(), 3]}, {"a": (np.ones(2) + 1e-6, 3.0)})
        self.assertEqual(inf, inf, allow_inf=True)
        self.assertNotEqual(torch.ones(2), torch.zeros(2))
        for pair in ((inf, inf), (1.0, 1.001), ("a", "b"), ([1], [1, 2]), (inf[:0], inf)):
            self.fails(self.assertEqual, *pair)
        self.fails(self.assertEqual, torch.ones(1), torch.ones(1).int(), exact_dtype=True)
        self.fails(self.assertNotEqual, 1.0, 1.0 + 1e-7)
        self.fails(self.assertWarns, lambda: None)

    @Dtypes(torch.float16, torch.int32)
    @Formats(2, 29)
    def test_made(self, device, dtype, npu_format):
        cpu, npu = utils.create_dtype_tensor((3, 4), dtype, npu_format, no_zero=True)
        assert (npu.device.type, npu.dtype) == (device, dtype)
        assert torch_npu.get_npu_format(npu) == npu_format
        assert npu.cpu().equal(cpu) and cpu.all()

    def test_broadcast(self):
        for cpu, npu in utils.test_2args_broadcast(torch.add):
            self.assertRtolEqual(cpu, npu)
        assert utils.get_cycles_per_ms() > 0

    @utils.SupportedDevices(["Ascend910B"])
    @utils.SkipIfNotGteCANNVersion("8.3.RC1")
    def test_supported(self):
        assert utils.create_common_tensor([np.float32, -1, [2]], 1, 2)[1].min() >= 1

    @utils.SupportedDevices(["Ascend910_93"])
    def test_other_chip(self): self.fail()
    @utils.SkipIfNotGteCANNVersion("99.0")
    def test_later_cann(self): self.fail()
    @skipIfUnsupportMultiNPU(3)
    def test_more_devices(self): self.fail()
    @utils.SkipIfNotRegistered()("npu_absent", "never written")
    def test_missing_operator(self): self.fail()
    def test_disabled(self): self.fail()

    @utils.SkipIfNoLapack()
    @utils.SkipIfNotRegistered()("aten::add", "")
    def test_small_helpers(self):
        assert [*utils.iter_indices(torch.ones(1, 2))] == [(0, 0), (0, 1)]
        assert utils.is_iterable("a") and not utils.is_iterable(1)
        sparse, _, values = self.genSparseTensor((3, 4), 2, 4, True)
        self.assertTensorsSlowEqual(self.safeToDense(sparse).sum(), values.sum())
        self.fails(self.assertObjectIn, [], [[]])
        path = os.environ["DISABLED_TESTS_FILE"] + ".baseline"
        utils.Baseline(path).set_baseline("mm", 1.5)
        assert utils.Baseline(path).get_baseline("mm") is None
        utils.dump_baseline()
        assert utils.Baseline(path).get_baseline("mm") == 1.5

@instantiate_ops_tests([
    types.SimpleNamespace(name=name, dtypes=[torch.float32], samples=function)
    for name, function in (
        ("median", samples.sample_inputs_median_custom),
        ("normal", samples.sample_inputs_normal_tensor_second),
    )
])
class Operators(TestCase):
    def test_shapes(self, device, dtype, op):
        for pair in zip(*(op.samples(op, on, dtype, False) for on in (device, "cpu")), strict=True):
            outs = [getattr(torch, op.name)(s.input, *s.args, **s.kwargs) for s in pair]
            ours, theirs = (out[0] if isinstance(out, tuple) else out for out in outs)
            assert (ours.device.type, ours.dtype, ours.shape) == (device, dtype, theirs.shape)

run_tests()
"""


@pytest.mark.skipif(not importlib.util.find_spec("expecttest"), reason="needs expecttest")
def test_a_suite_written_for_ascend(tmp_path):
    disabled = tmp_path / "disabled.json"
    disabled.write_text(json.dumps({"test_disabled (__main__.Suite)": ["", [""]]}), "utf-16")
    report = run_process("-c", SUITE, "-v", DISABLED_TESTS_FILE=disabled).stderr
    assert report.count(") ... ") == 19, report
    assert "OK (skipped=5)" in report
    assert "test_shapes_median_float32" in report
    assert "test_made_float16_29" in report
