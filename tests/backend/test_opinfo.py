import importlib.util

import pytest

from support import ROOT, host_only, run_process

SHARDS = 4


@host_only
@pytest.mark.skipif(not importlib.util.find_spec("expecttest"), reason="OpInfo needs expecttest")
@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_float32_operator_matches_the_cpu(shard):
    sweep = ROOT / "tests/backend/opinfo_sweep.py"
    summary = run_process(sweep, shard, SHARDS, ANYNPU_RULES="off", OMP_NUM_THREADS=1).stdout
    assert int(summary.split()[0]) > 600 // SHARDS
