"""Times what serving and fine-tuning spend most on, beside native PyTorch on the same device.

Ours and native PyTorch run in separate processes, and take turns. On a GPU, all but training is
timed in graphs. Where PyTorch has several ways, the fastest counts.
"""

import argparse
import functools
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace

import peer
import torch
from serving_suite.attention import Paged, Training
from serving_suite.decode import Decode, Model
from serving_suite.products import Product
from serving_suite.work import Build, Figures, measure

QUANTIZED = "w8a8", "w8a16", "w4a16"
SMALL_MODEL = Model(layers=2, hidden=1024, width=3072, heads=8, kv_heads=2, vocabulary=8192)


class Table:
    """Prints each row as soon as it is known. One that fails does not stop the others."""

    def __init__(self, native: peer.Process, device: str, profiled: bool) -> None:
        self.native, self.device, self.profiled = native, device, profiled
        self.on_gpu = device == "cuda"
        self.failures = 0

    def attempt(self, function: Callable[[], Figures]) -> Figures | None:
        try:
            return function()
        except (RuntimeError, TypeError, ValueError):
            traceback.print_exc(limit=-2)
            self.failures += 1
            return None

    def theirs(self, *builds: Build) -> Figures | None:
        def in_peer(build: Build) -> Figures:
            return self.native.call(
                measure, build, self.device, self.on_gpu, profiled=self.profiled
            )

        found = [self.attempt(functools.partial(in_peer, build)) for build in builds]
        return min(filter(None, found), key=lambda one: one.microseconds, default=None)

    def row(self, name: str, build: Build, base: Figures | None) -> Figures | None:
        ours = self.attempt(lambda: measure(build, "npu", self.on_gpu, profiled=self.profiled))
        if ours is None:
            print(f"{name:46}    failed", flush=True)
            return None
        line = f"{name:46}{ours.microseconds:10.1f}"
        if base is not None:
            line += f"{base.microseconds:10.1f}{ours.microseconds / base.microseconds:7.2f}"
        print(f"{line:73}{ours.peak_mib:10.1f}", *ours.kernels, sep="\n", flush=True)
        if base is not None and base.kernels:
            print("  The base:", *base.kernels, sep="\n", flush=True)
            base.kernels = []
        return replace(ours, kernels=[])

    def growth(self, name: str, builds: Sequence[Build]) -> None:
        found = [
            self.attempt(functools.partial(measure, build, "npu", self.on_gpu, timed=False))
            for build in builds
        ]
        figures = ("    failed" if one is None else f"{one.peak_mib:10.1f}" for one in found)
        print(f"{name:46}{''.join(figures)}", flush=True)


def paged_cases(on_gpu: bool) -> dict[str, Paged]:
    count = 64 if on_gpu else 8
    return {
        "_npu_paged_attention": Paged("atb", count, 2560),
        "npu_fused_infer_attention_score": Paged("score", count, 2560),
        "int8 cache": Paged("int8", count, 2560),
        "one long sequence": Paged("atb", 1, 32768),
        "MLA, 16 heads": Paged("latent", count, 2560, heads=16, kv_heads=1),
        "MLA, 128 heads": Paged("latent", count, 2560, heads=128, kv_heads=1),
        "causal prefill": Paged("score", 4, 2048, rows=2048)
        if on_gpu
        else Paged("score", 1, 512, rows=512),
    }


def paged(table: Table) -> None:
    """Paged attention, over SDPA on a bfloat16 cache that is not paged."""

    @functools.cache
    def base(case: Paged) -> Figures | None:
        folded = functools.partial(case.native, folded=True)
        if case.form == "latent":
            return table.theirs(folded)
        return table.theirs(case.native, *([] if table.on_gpu or case.rows > 1 else [folded]))

    for name, case in paged_cases(table.on_gpu).items():
        plain = case if case.form == "latent" else replace(case, form="score")
        table.row(name, case.ours, base(plain))


def training_cases(shape: tuple[int, int, int]) -> dict[str, Training]:
    return {"dropout 0.1": Training(shape, dropout=0.1), "pse": Training(shape, has_bias=True)}


def training(table: Table) -> None:
    """Both passes of causal npu_fusion_attention, over SDPA."""
    for name, case in training_cases((2, 32, 4096) if table.on_gpu else (1, 4, 512)).items():
        table.row(name, case.ours, table.theirs(case.native))


def product_of(on_gpu: bool, kind: str, rows: int, transposed: bool) -> Product:
    outputs = 28672 if on_gpu else 14336 if rows <= 16 else 2048
    return Product(kind, rows, 4096, outputs, transposed, 2**28 if on_gpu else 2**27)


def products(table: Table) -> None:
    """Quantised products with K = 4096, over the fastest in 16 bits."""
    for rows in (1, 16, 64, 4096) if table.on_gpu else (1, 16, 512):
        product = functools.partial(product_of, table.on_gpu, rows=rows)
        forms = [product("bfloat16", transposed=each) for each in (True, False)]
        if rows == 1 and not table.on_gpu:
            forms.append(product("float16", transposed=True))
        base = table.theirs(*forms)
        for kind in QUANTIZED:
            for layout in ("[K, N]", "[N, K]"):
                case = product(kind, transposed=layout == "[N, K]")
                table.row(f"{rows} rows, {kind}, {layout}, N = {case.outputs}", case, base)


def decode(table: Table) -> None:
    """A decode step after 1,024 tokens: bfloat16 over plain PyTorch, and others over bfloat16."""
    for batch in (1, 64):
        case = Decode(Model() if table.on_gpu else SMALL_MODEL, batch, 1024)
        base = table.row(f"batch {batch}, bfloat16", case, table.theirs(case))
        for kind in ("w4a16", "w8a8"):
            table.row(f"batch {batch}, {kind}", replace(case, kind=kind), base)


def memory(table: Table) -> None:
    """Peak MiB beyond the inputs: at the usual size, and at ten times the keys, tokens or rows."""
    on_gpu = table.on_gpu
    for name, case in paged_cases(on_gpu).items():
        if case.rows == 1:
            table.growth(name, [replace(case, keys=case.keys * n).ours for n in (1, 10)])
    tokens = 4096 if on_gpu else 256
    short, long = (training_cases((1, 2, tokens * n)) for n in (1, 10))
    for name in short:
        table.growth(f"{name}, 2 heads of {tokens} tokens", [short[name].ours, long[name].ours])
    for kind in QUANTIZED:
        one = replace(product_of(on_gpu, kind, 16, transposed=False), cache_bytes=1)
        table.growth(f"16 rows, {kind}", [one, replace(one, rows=160)])
    model = Model(layers=2) if on_gpu else SMALL_MODEL
    table.growth("decode step, batch 64", [Decode(model, 64, 1024 * n) for n in (1, 10)])


SECTIONS = {section.__name__: section for section in (paged, products, decode, training, memory)}


def start(device: str) -> None:
    torch.ones(8, 8, device=device).square().sum().item()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--profile", action="store_true", help="list each row's kernels")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")

    with peer.Process() as native:
        table = Table(native, peer.engine_device(), options.profile)
        native.submit(start, table.device)
        start("npu")
        for name in options.sections or SECTIONS:
            began = time.perf_counter()
            print(f"\n{SECTIONS[name].__doc__}")
            if name != "memory":
                print(f"{'':46}{'us':>10}{'base':>10}{'ratio':>7}{'peak MiB':>10}", flush=True)
            SECTIONS[name](table)
            print(f"({time.perf_counter() - began:.0f} s)", flush=True)
    return int(table.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
