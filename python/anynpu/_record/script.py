"""Tries PyTorch's standard operators in each dtype on an Ascend chip, and writes a profile.

Written by `anynpu record`. It needs only torch and torch_npu, and uses one device. If it is
stopped, the same command goes on from where it was. Then, on any machine with anynpu:

    anynpu record --diff ascend.profile     # where the chip differs from anynpu's table
    ANYNPU_PROFILE=ascend.profile pytest    # behave as the chip did
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import select
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import IO, Any, Callable  # noqa: UP035 (Ascend machines may have Python 3.8)

HEADING = "anynpu-profile 1"
OUTCOMES = ("accepts", "falls-back", "refuses", "crashes")
DTYPES = """float32 float16 bfloat16 float64 uint8 int8 int16 int32 int64 bool complex64 complex128
    uint16 uint32 uint64 float8_e4m3fn float8_e5m2""".split()  # noqa: SIM905
START_SECONDS = 600  # For importing torch_npu and opening the device.

# Operators of torch.ops.aten, and the arguments that they are called with, as Inputs names them.
# `name=operator` records a call under another name.
PROBES = """
abs acos acosh all amax amin aminmax angle any argmax argmin asin asinh atan atanh | x
bitwise_not ceil celu cos cosh count_nonzero digamma elu erf erfc erfinv exp exp2 expm1 | x
floor frac frexp gelu glu hardshrink hardsigmoid hardswish hardtanh histc i0 isfinite | x
isnan isneginf isposinf leaky_relu lgamma log log10 log1p log2 log_sigmoid_forward | x
logical_not logit mean median mish mode nan_to_num nanmedian nansum neg nonzero | x
max.default min.default | x
prod reciprocal relu round rsqrt sgn sigmoid sign silu sin sinc sinh softplus softshrink | x
sort argsort sqrt sum tan tanh tril triu trunc trace _unique2 unique_consecutive | x
std std_mean var var_mean linalg_vector_norm zero=zero_ normal_ uniform=uniform_ | x
exponential=exponential_ cauchy=cauchy_ log_normal=log_normal_ poisson special_entr | x
special_erfcx special_i0e special_i1 special_ndtri _pdist_forward | x
add atan2 bitwise_and bitwise_or bitwise_xor copysign div eq equal floor_divide fmax fmin | x, x
fmod gcd ge gt heaviside hypot isclose isin lcm le logaddexp logaddexp2 logical_and | x, x
logical_or logical_xor lt maximum minimum mm mul ne nextafter normal pow remainder sub | x, x
xlogy polar complex huber_loss kl_div l1_loss mse_loss smooth_l1_loss soft_margin_loss | x, x
__lshift__ __rshift__ _euclidean_dist | x, x
addcdiv addcmul addmm lerp | x, x, x
pow.Tensor_Scalar isin.Tensor_Scalar clamp_max clamp_min fill=fill_ topk kthvalue | x, 2
clamp threshold | x, 1, 2
random=random_ | x, 0, 2
norm | x, 2, [1]
cumprod cumsum _logcumsumexp max.dim min.dim unique_dim | x, 1
_cummax_helper=cummax _cummin_helper=cummin | x, 1
_softmax _log_softmax | x, 1, False
flip roll logsumexp | x, [1]
repeat | x, [2, 1]
constant_pad_nd | x, [1, 1]
repeat_interleave.self_int | x, 2, 1
repeat_interleave | x, index, 1
sort.stable | x, stable=True
cat stack | [x, x]
_foreach_exp _foreach_expm1 _foreach_log _foreach_log10 _foreach_log1p _foreach_log2 | [x, x]
_foreach_reciprocal | [x, x]
cast=_to_copy | x, dtype=torch.float16 if dtype == torch.float32 else torch.float32
dot vdot searchsorted bucketize | row, row
bincount | row
mv | x, row
addmv | row, x, row
addr | x, row, row
bmm | batch, batch
baddbmm | batch, batch, batch
addbmm | x, batch, batch
linalg_cross | t(2, 3), t(2, 3)
_cdist_forward | x, x, 2.0, None
linalg_qr _linalg_svd _linalg_det _linalg_eigh linalg_inv_ex linalg_cholesky_ex | identity
linalg_lu_factor_ex linalg_matrix_exp | identity
linalg_solve_triangular | identity, x, upper=True
multinomial | ones, 2
binary_cross_entropy binary_cross_entropy_with_logits | ones, ones
nll_loss_forward | x, index, None, 1, -100
nll_loss2d_forward | t(1, 4, 2, 2), index.view(1, 2, 2), None, 1, -100
multilabel_margin_loss_forward | x, grid, 1
multi_margin_loss | x, index
_ctc_loss | t(4, 1, 4), index[None, 1:3], [4], [2]
index | x, [index]
index_put | x, [index], x
index_put:mask-index=index_put | x, [mask[0]], x
index_select | x, 0, index
index_add index_copy | x, 0, index, x
index_fill | x, 0, index, 1
gather | x, 1, grid
scatter scatter_add | x, 1, grid, x
take | x, index
put | x, index, row
masked_fill | x, mask, 0
masked_select | x, mask
masked_scatter | x, mask, x
where | mask, x, x
arange eye hann_window randperm | 4, dtype=dtype, device=device
linspace | 0, 1, 4, dtype=dtype, device=device
stft | t(64), 16, 4, 16, None, False, None, True
_prelu_kernel | x, t(1, 1)
rrelu_with_noise | x, x
native_dropout | x, 0.5, True
native_layer_norm | x, [4], row, row, 1e-5
native_batch_norm | image, t(4), t(4), t(4), t(4), True, 0.1, 1e-5
native_group_norm | image, t(4), t(4), 1, 4, 16, 2, 1e-5
convolution | image, t(4, 4, 3, 3), None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1
avg_pool2d max_pool2d_with_indices _adaptive_avg_pool2d adaptive_max_pool2d | image, [2, 2]
avg_pool3d max_pool3d_with_indices _adaptive_avg_pool3d adaptive_max_pool3d | volume, [2, 2, 2]
max_unpool2d | t(1, 1, 4, 4), grid[None, None], [8, 8]
im2col | image, [2, 2], [1, 1], [0, 0], [1, 1]
col2im | t(1, 4, 9), [4, 4], [2, 2], [1, 1], [0, 0], [1, 1]
channel_shuffle pixel_shuffle pixel_unshuffle | image, 2
reflection_pad1d replication_pad1d | batch, [1] * 2
reflection_pad2d replication_pad2d | image, [1] * 4
reflection_pad3d replication_pad3d | volume, [1] * 6
upsample_nearest1d | batch, [8]
upsample_nearest2d | image, [8, 8]
upsample_nearest3d | volume, [8, 8, 8]
upsample_linear1d | batch, [8], False
upsample_bilinear2d upsample_bicubic2d | image, [8, 8], False
upsample_trilinear3d | volume, [8, 8, 8], False
grid_sampler_2d | image, t(1, 2, 2, 2), 0, 0, False
grid_sampler_3d | volume, t(1, 2, 2, 2, 3), 0, 0, False
affine_grid_generator | t(1, 2, 3), [1, 1, 4, 4], False
"""


def probes() -> dict[str, str]:
    """The call that is recorded under each name."""
    calls = {}
    for line in PROBES.strip().splitlines():
        names, arguments = line.split(" | ")
        for entry in names.split():
            name, _, operator = entry.partition("=")
            calls[name] = f"torch.ops.aten.{operator or name}({arguments})"
    return dict(sorted(calls.items()))


class Inputs(dict):  # type: ignore[type-arg]
    """The names in a probe. Each tensor is new, and made on the CPU, so that it needs no kernel."""

    def __init__(self, dtype: str, device: str) -> None:
        import torch

        kind = getattr(torch, dtype)

        def t(*shape: int) -> torch.Tensor:
            values = torch.arange(torch.Size(shape).numel()) % 3 + 1.0
            return values.view(shape).to(kind).to(device)

        self._makers: dict[str, Callable[[], Any]] = {
            "torch": lambda: torch,
            "dtype": lambda: kind,
            "device": lambda: device,
            "t": lambda: t,
            "row": lambda: t(4),
            "x": lambda: t(4, 4),
            "batch": lambda: t(2, 4, 4),
            "image": lambda: t(1, 4, 4, 4),
            "volume": lambda: t(1, 2, 4, 4, 4),
            "ones": lambda: torch.ones(4, 4).to(kind).to(device),
            "identity": lambda: torch.eye(4).to(kind).to(device),
            "index": lambda: torch.arange(4).to(device),
            "grid": lambda: torch.arange(4).repeat(4, 1).to(device),
            "mask": lambda: torch.ones(4, 4, dtype=torch.bool).to(device),
        }

    def __missing__(self, name: str) -> Any:
        return self._makers[name]()


def run(call: str, dtype: str, device: str) -> str | None:
    """The error's text, if there is one."""
    import torch_npu

    try:
        eval(call, {}, Inputs(dtype, device))
        if device != "cpu":
            torch_npu.npu.synchronize()
    except Exception as error:
        return str(error)
    return None


class Worker:
    """The process that uses the device, and may die of it."""

    def __init__(self, device: str) -> None:
        import torch

        import torch_npu

        self._device = device
        self._calls = probes()
        self._on_cpu: set[str] = set()
        torch_npu.npu.set_device(device)
        torch_npu.npu.set_compile_mode(jit_compile=False)
        if error := self.fault():
            sys.exit(error)
        cann = "unknown"
        with contextlib.suppress(Exception):  # Older releases cannot tell.
            cann = torch_npu.npu.utils.get_cann_version() or cann
        facts = {
            "chip": torch_npu.npu.get_device_name(device),
            "cann": cann,
            "torch": torch.__version__,
            "torch_npu": torch_npu.__version__,
        }
        self.facts = [f"{key} {re.sub('[^ -~]', '', str(value))}" for key, value in facts.items()]

    def fault(self) -> str | None:
        return run("x + x", "float32", self._device)

    def outcome(self, name: str, dtype: str) -> str:
        import torch

        if not hasattr(torch, dtype):
            return "skips"
        call = self._calls[name]
        start = os.fstat(2).st_size  # The supervisor makes that a file.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            error = run(call, dtype, self._device)
        said = os.pread(2, 1 << 16, start).decode(errors="replace")
        said += " ".join(str(warning.message) for warning in caught)
        if re.search("fall ?back to run on the CPU|running on CPU", said):
            self._on_cpu.add(name)  # That is said only once.
        if error is None:
            return "falls-back" if name in self._on_cpu else "accepts"
        if "EZ1001" in error:
            return "refuses"
        # The call may mean nothing in this dtype, or in this release of PyTorch.
        if run(call, "float32" if dtype.endswith("float16") else dtype, "cpu") is not None:
            return "skips"
        return "falls-back" if "TORCH_NPU_FALLBACK_CPU_DISABLE" in error else "refuses"


def work(device: str) -> None:
    """Answers each line `name dtype` with an outcome, and `broken` if the device now is."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Libraries print.
    worker = Worker(device)
    print("\t".join(worker.facts), file=answers)
    for line in sys.stdin:
        outcome = worker.outcome(*line.split())
        broken = outcome != "accepts" and worker.fault() is not None
        print(outcome, "broken" if broken else "", file=answers)


class Chip:
    """Asks a worker, and starts another when one has died, hung or broken the device."""

    def __init__(self, device: str, timeout: float, log: IO[bytes]) -> None:
        self._device, self._timeout, self._log = device, timeout, log
        self._process: subprocess.Popen[bytes] | None = None
        self.facts = self._start()

    def outcome(self, name: str, dtype: str) -> str:
        if self._process is None:
            self._start()
        assert self._process and self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(f"{name} {dtype}\n".encode())
        answer = self._answer(self._timeout).split() or ["crashes", "broken"]
        if "broken" in answer:
            self.stop()
        return answer[0]

    def stop(self) -> None:
        if self._process is not None:
            with self._process:
                self._process.kill()
        self._process = None

    def _start(self) -> list[str]:
        exact = {"ASCEND_LAUNCH_BLOCKING": "1", "TORCH_NPU_FALLBACK_CPU_DISABLE": "1"}
        self._log.seek(0)
        self._log.truncate()
        self._process = subprocess.Popen(
            [sys.executable, __file__, "--worker", "--device", self._device],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            env={**os.environ, **exact},
        )
        facts = self._answer(START_SECONDS)
        if not facts:
            self.stop()
            self._log.seek(0)
            said = self._log.read().decode(errors="replace")[-2000:]
            sys.exit(f"{said}\nThe device {self._device} cannot be used through torch_npu.")
        return facts.split("\t")

    def _answer(self, timeout: float) -> str:
        assert self._process and self._process.stdout
        ready, _, _ = select.select([self._process.stdout], [], [], timeout)
        return self._process.stdout.readline().decode().strip() if ready else ""


def resume(journal: Path, facts: list[str]) -> dict[tuple[str, str], str]:
    """The outcomes so far. The journal is left with whole lines only."""
    head = [HEADING, *facts]
    lines = journal.read_text(errors="replace").split("\n")[:-1] if journal.exists() else []
    if lines[: len(head)] != head[: len(lines)]:
        sys.exit(f"{journal} is from another chip or release. Remove it, or name another profile.")
    cells = [words for words in map(str.split, lines[len(head) :]) if len(words) == 3]
    replace(journal, head + [" ".join(words) for words in cells])
    return {(name, dtype): outcome for name, outcome, dtype in cells}


def replace(path: Path, lines: list[str]) -> None:
    draft = path.with_name(path.name + ".new")
    draft.write_text("\n".join(lines) + "\n")
    draft.replace(path)


def profile_lines(facts: list[str], outcomes: dict[tuple[str, str], str]) -> list[str]:
    lines = [HEADING, *facts]
    for name in sorted({name for name, _ in outcomes}):
        for outcome in OUTCOMES:
            dtypes = [dtype for dtype in DTYPES if outcomes.get((name, dtype)) == outcome]
            if dtypes:
                lines.append(" ".join([name, outcome, *dtypes]))
    return [*lines, "end"]


def record(chip: Chip, names: list[str], profile: Path) -> None:
    journal = profile.with_name(profile.name + ".partial")
    outcomes = resume(journal, chip.facts)
    print(", ".join(chip.facts), file=sys.stderr)
    if outcomes:
        print(f"Going on after {len(outcomes)} calls in {journal}.", file=sys.stderr)
    began = time.monotonic()
    with journal.open("a", buffering=1) as file:
        for number, name in enumerate(names, 1):
            pending = [dtype for dtype in DTYPES if (name, dtype) not in outcomes]
            if pending:
                seconds = time.monotonic() - began
                print(f"[{number}/{len(names)}, {seconds:.0f} s] {name}", file=sys.stderr)
            for dtype in pending:
                outcomes[name, dtype] = chip.outcome(name, dtype)
                print(name, outcomes[name, dtype], dtype, file=file)
                if outcomes[name, dtype] == "crashes":
                    print(f"  {dtype} crashed or hung", file=sys.stderr)
    replace(profile, profile_lines(chip.facts, outcomes))
    journal.unlink()
    print(f"Wrote {profile}.", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("profile", nargs="?", type=Path, default=Path("ascend.profile"))
    parser.add_argument("--device", default="npu:0")
    parser.add_argument("--only", metavar="NAME,...", help="try only these operators")
    parser.add_argument(
        "--timeout", type=float, default=120, help="seconds after which a call has hung (120)"
    )
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        work(options.device)
        return

    names = options.only.split(",") if options.only else list(probes())
    if unknown := sorted(set(names) - set(probes())):
        parser.error(f"--only: there is no probe of {', '.join(unknown)}")
    if not 0 < options.timeout <= 86400:
        parser.error("--timeout must be above 0, and at most a day")
    if options.profile.exists():
        parser.error(f"{options.profile} exists. Remove it, or name another file")
    with tempfile.TemporaryFile() as log:
        chip = Chip(options.device, options.timeout, log)
        try:
            record(chip, names, options.profile)
        except KeyboardInterrupt:
            sys.exit("Stopped. The same command goes on from here.")
        except OSError as error:
            sys.exit(str(error))
        finally:
            chip.stop()


if __name__ == "__main__":
    main()
