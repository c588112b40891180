"""Results do not depend on the tensors' layout or on the engine."""

import io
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

OPERATORS = library().operators
TOLERANCES = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 2e-2}


@pytest.mark.parametrize("op", OPERATORS)
def test_layouts_agree(op):
    for seed in range(len(SIZES)):
        plain = acl_sweep.run_case(op, seed, "contiguous")
        other = acl_sweep.run_case(op, seed, LAYOUTS[1 + seed % 3])
        assert_agree(plain, other, f"seed {seed}")


@pytest.fixture(scope="module")
def sweeps():
    """For each engine, the outputs by operator and seed. A process has only one engine."""

    def sweep(engine):
        done = subprocess.run(
            [sys.executable, acl_sweep.__file__, "--pickle", "--rounds=3"],
            env=os.environ | {"ANYNPU_ENGINE": engine},
            capture_output=True,
            check=False,
        )
        if done.returncode == acl_sweep.NO_ENGINE and os.environ.get("ANYNPU_ENGINE") != engine:
            pytest.skip(done.stderr.decode())
        assert done.returncode == 0, done.stderr.decode()
        results, stream = {}, io.BytesIO(done.stdout)
        while stream.tell() < len(done.stdout):
            op, seed, outputs = pickle.load(stream)
            results.setdefault(op, {})[seed] = outputs
        return results

    return {engine: sweep(engine) for engine in ("cuda", "host")}


@pytest.mark.parametrize("op", OPERATORS)
def test_engines_agree(sweeps, op):
    for seed, outputs in sweeps["host"][op].items():
        assert_agree(outputs, sweeps["cuda"][op][seed], f"seed {seed}")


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
            np.testing.assert_array_equal(array.bits.view("u1"), other.bits.view("u1"), label)
        elif not chosen[number]:
            values, expected = array.values()[rows], other.values()[rows]
            rtol = TOLERANCES[array.dtype]
            atol = 1e-5 * max(float(np.abs(expected).max()), 1)  # Long sums cancel.
            np.testing.assert_allclose(values, expected, rtol, atol, err_msg=label)
