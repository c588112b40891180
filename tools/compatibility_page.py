"""Prints docs/compatibility.md, by looking up each of upstream's public names in this package.

It fails if a name exists that no test uses, since the page would call it working on no evidence.
"""

import collections
import functools
import re
import sys
import textwrap
import warnings
from pathlib import Path

from tested_names import look_up, tested_objects

from torch_npu._records import records

STATES = WORKING, HARDWARE_ONLY, MISSING = "Working", "Hardware-only", "Missing"
UNTESTED = "untested"
UNPUBLISHED = {"npu_matmul_compress_dequant"}  # Only the chip can read its weights.
WIDTH = 74
ROOT = Path(__file__).parents[1]

INTRODUCTION = """\
# Compatibility

Every public name of Huawei's `torch_npu`, as of August 2026, and its state in anynpu. Names are
given without `torch_npu.`. One that a submodule repeats, as `npu.memory` does `npu.empty_cache`, is
counted each time and listed once. `make docs` writes this page from `tools/upstream_names.txt`.

- **Working**: a test uses it, and it does its job within the limits that its own page gives.
- **Hardware-only**: it only means something on silicon, so it warns once, or raises.
- **Missing**: it does not exist, so `hasattr` is False. An operator's `AttributeError` says
  that anynpu lacks it.

[Upstream's tests](upstream-tests.md) show how closely the working names follow it.
"""

# A name goes to the first family whose pattern it has.
PACKAGE_FAMILIES = [
    ("Distributed training", "distributed.md", r"^distributed\.|SyncBatchNorm"),
    ("Profiling", "profiler.md", "profiler|mstx"),
    ("Testing helpers", "device.md#testing-helpers", r"^testing\."),
    ("Optimizers", "tensors.md#fused-optimizers", r"^optim\."),
    ("Compiling", "compile.md", r"npugraph_ex|^jit\."),
    ("Contributed modules", "contrib.md", r"^contrib\."),
    ("Graphs", "graphs.md", r"^npu\..*([gG]raph|super_kernel|capturing)"),
    ("Checkpoints", "checkpoints.md", "serialization|save_async"),
    ("Tensors and storages", "tensors.md", r"^multiproc|combine\w+tensor|Storage$|HiFloat8"),
    ("Utilities", "utilities.md", r"^utils\.|^npu\..*(dump|stress)|checksum"),
    ("Memory", "streams-and-memory.md#memory", r"^npu\..*(?i:mem|alloc|cache|pool)"),
    ("Streams and events", "streams-and-memory.md", r"^npu\..*(?i:stream|event|sync)"),
    ("Random numbers", "device.md#random-numbers", r"^npu\..*(seed|rng)"),
    ("Mixed precision", "device.md#mixed-precision", r"^npu\..*(amp|autocast|overflow)"),
    ("Devices and options", "device.md", r"^npu\."),
]
# For the operators that have no record yet.
OPERATOR_FAMILIES = {
    "moe": "moe|ffn_to|to_ffn|worker|topk_div",
    "collective": "all_gather|all_to_all|alltoall|reduce_scatter|all_reduce",
    "cache": "cache|scatter",
    "attention": "attention|attn|nsa|mla|indexer|delta_rule|rel_pos",
    "loss": "cross_entropy|online_max_sum",
    "matmul": "matmul|gmm|bmm|linear|ffn",
    "rotary": "rope|rotary",
    "norm": "norm_|norm$",
    "activation": "glu|gelu|mish|silu|softmax",
    "quant": "quant|int4|ifmr",
    "optim": "adam",
    "sampling": "top_k_top_p|exponential|dropout",
    "cast": "cast|format|storage|data_ptr",
    "convolution": "conv",
    "detection": "iou|nms|roi|box|anchor|rotated|assign|sub_sample|choice|normalize_batch",
    "recurrent": "lstm|gru",
    "other": "",
}
TITLES = {
    "moe": "MoE",
    "quant": "quantisation",
    "optim": "optimizer",
    "cast": "cast and format",
    "latent": "latent attention",
    "sparse": "sparse attention",
}


@functools.cache
def operator_families() -> dict[str, str]:
    return {one.name.partition("::")[2]: one.family for one in records() if one.summary}


def family_of(name: str) -> tuple[str, str | None]:
    """Its title, and the page that describes it."""
    for title, page, pattern in PACKAGE_FAMILIES:
        if re.search(pattern, name):
            return title, page
    family = next(key for key, pattern in OPERATOR_FAMILIES.items() if re.search(pattern, name))
    family = operator_families().get(name, family)
    return f"Operators: {TITLES.get(family, family)}", None


@functools.cache
def upstream_names() -> dict[str, str]:
    """Each with the reason why it stays missing, if its line gives one."""
    lines = (ROOT / "tools/upstream_names.txt").read_text().splitlines()
    return {name: reason.strip() for name, _, reason in (line.partition(" ") for line in lines)}


def survey() -> dict[tuple[str, str | None], dict[str, list[str]]]:
    """The names in each state, by family."""
    tested = tested_objects()
    families: dict[tuple[str, str | None], dict[str, list[str]]] = {}
    for full in upstream_names():
        found, name = look_up(full), full.removeprefix("torch_npu.")
        if found is None:
            state = MISSING
        elif name in UNPUBLISHED or (found.__doc__ or "").startswith("Needs Ascend hardware"):
            state = HARDWARE_ONLY
        else:
            state = WORKING if any(found is one for one in tested) else UNTESTED
        families.setdefault(family_of(name), collections.defaultdict(list))[state].append(name)
    return dict(sorted(families.items(), key=lambda item: ("Operators" in item[0][0], item[0][0])))


def listed_once(names: list[str]) -> list[str]:
    def ends(name: str) -> tuple[str, str]:
        return name.partition(".")[0], name.rpartition(".")[2]

    return sorted({ends(name): name for name in sorted(names, key=len, reverse=True)}.values())


def cell(name: str) -> str:
    return (
        f"[`{name}`](operators.md#{name.lower()})" if name in operator_families() else f"`{name}`"
    )


def print_family(title: str, page: str | None, names: dict[str, list[str]]) -> None:
    print(f"\n## {title}\n")
    if page is not None:
        print(f"See [its page]({page}).\n")
    print("| State | Names |\n|---|---|")
    for state in STATES:
        rows = textwrap.wrap(" ".join(listed_once(names[state])), WIDTH, break_long_words=False)
        for number, row in enumerate(rows):
            print(f"| {'' if number else state} | {', '.join(map(cell, row.split()))} |")
    by_reason: dict[str, list[str]] = {}
    for name in names[MISSING]:
        if reason := upstream_names()[f"torch_npu.{name}"]:
            by_reason.setdefault(reason, []).append(name)
    for reason, missing in by_reason.items():
        note = f"{', '.join(map(cell, missing))}: {reason}"
        print(f"\n{textwrap.fill(note, 110, break_on_hyphens=False)}")


def main() -> None:
    warnings.simplefilter("ignore")
    families = survey()
    if untested := [name for names in families.values() for name in names[UNTESTED]]:
        sys.exit(f"No test uses these names: {', '.join(untested)}")
    print(INTRODUCTION)
    print(f"| Family | {' | '.join(STATES)} |\n|---|---|---|---|")
    for (title, _), names in families.items():
        anchor = title.lower().replace(":", "").replace(" ", "-")
        print(f"| [{title}](#{anchor}) | {' | '.join(str(len(names[s])) for s in STATES)} |")
    totals = [sum(len(names[state]) for names in families.values()) for state in STATES]
    print(f"| All | {' | '.join(map(str, totals))} |")
    for (title, page), names in families.items():
        print_family(title, page, names)


if __name__ == "__main__":
    main()
