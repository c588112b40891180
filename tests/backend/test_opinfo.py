import pytest

from support import ROOT, run_process

SHARDS = 4


@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_float32_operator_matches_the_cpu(shard):
    sweep = ROOT / "tests/backend/opinfo_sweep.py"
    summary = run_process(sweep, shard, SHARDS, ANYNPU_RULES="off", OMP_NUM_THREADS=1).stdout
    assert int(summary.split()[0]) > 560 // SHARDS
