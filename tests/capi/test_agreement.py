"""Results do not depend on the tensors' layout or on the engine."""

import os
import pickle
import subprocess
import sys

import acl_sweep
import numpy as np
import pytest
from acl_cases import SIZES
from acl_device import LAYOUTS
from acl_library import library

from support import ENGINE

TOLERANCES = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 2e-2}


@pytest.mark.filterwarnings("ignore:.*moe-weight-dtype")
@pytest.mark.parametrize("op", library().operators)
def test_layouts_agree(op):
    for seed in range(len(SIZES)):
        plain = acl_sweep.run_case(op, seed, "contiguous")
        other = acl_sweep.run_case(op, seed, LAYOUTS[1 + seed % 3])
        assert_agree(plain, other, f"seed {seed}")


def sweep(rounds, **variables):
    """Yield the results of a process of its own, since a process has only one engine."""
    command = [sys.executable, acl_sweep.__file__, "--pickle", f"--rounds={rounds}"]
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE) as process:
        while process.stdout.peek(1):
            yield pickle.load(process.stdout)
    if process.returncode == acl_sweep.NO_ENGINE and ENGINE == "host":
        pytest.skip("no usable GPU")
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("rounds", "variables"),
    [
        pytest.param(3, {"ANYNPU_ENGINE": "cuda"}, id="cuda"),
        pytest.param(
            1, {"ANYNPU_ENGINE": "host", "ATEN_CPU_CAPABILITY": "default"}, id="baseline-simd"
        ),
    ],
)
def test_the_host_engine_agrees_with(rounds, variables):
    failures = []
    pairs = zip(sweep(rounds, **variables), sweep(rounds, ANYNPU_ENGINE="host"), strict=True)
    for (op, seed, others), (_, _, outputs) in pairs:
        try:
            assert_agree(outputs, others, f"{op}, seed {seed}")
        except AssertionError as failure:
            failures.append(str(failure))
    assert not failures, "\n".join(failures)


def assert_agree(outputs, others, case):
    # Rounding may decide a near tie between two experts either way, and so change a whole row.
    chosen = [not exact and array.dtype == "int32" for array, exact in outputs]
    rows = slice(None)
    if any(chosen):
        mine, theirs = (side[chosen.index(True)][0].bits for side in (outputs, others))
        rows = (mine == theirs).all(axis=1)
        assert rows.mean() >= 0.99, case

    for number, ((array, exact), (other, _)) in enumerate(zip(outputs, others, strict=True)):
        label = f"{case}, output {number}"
        if exact:
            same = array.bits.tobytes() == other.bits.tobytes()
            assert same, f"{label}: {np.sum(array.bits != other.bits)} elements differ"
        elif not chosen[number]:
            values, expected = array.values()[rows], other.values()[rows]
            rtol = TOLERANCES[array.dtype]
            atol = 1e-5 * max(float(np.abs(expected).max()), 1)  # Long sums cancel.
            np.testing.assert_allclose(values, expected, rtol, atol, err_msg=label)
