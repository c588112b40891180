"""Prints docs/operator-limits.md, from the table in src/runtime/rules/operators.txt."""

import textwrap
from collections import defaultdict

from anynpu import _limits

INTRODUCTION = """\
# Limits of standard operators

Ascend's kernels take fewer dtypes than PyTorch's, and some operators have no kernel. This page
lists what anynpu refuses and warns of on each chip, in eager code, compiled code, graphs and the C
API. None of it was checked on Ascend hardware; [a profile](record.md) from a chip overrides it.

| A call | Here | [Rule](chip-rules.md) |
|---|---|---|
| is *refused* | raises Ascend's error `EZ1001` | `operator-dtype`, `cast-dtype`, `float64-matmul` |
| is *warned of* | warns once for the operator and the dtype, and is computed | `unlisted-call` |
| is *missing* | raises | `missing-operator` |
| *runs on the CPU* | warns, or raises under `TORCH_NPU_FALLBACK_CPU_DISABLE=1` | `cpu-fallback` |

Operators go by the ATen name that reaches the device: `torch.matmul` and `linear` are `mm`, `bmm`
or `addmm`, and `torch.zeros` is `zero`. A name covers the in-place and `out=` forms, and `cast` is
a copy on the device that changes the dtype. The dtype is that of the first tensor, unless an
argument is named. `ints` are uint8 and int8 to int64, and `complex` is complex64 and complex128.

## How the sources are weighed

Each line of `src/runtime/rules/operators.txt` is one claim, with its source and its strength. The
first of these that matches decides:

1. A check in op-plugin, or a dtype outside the list that a kernel printed, refuses.
2. A test or a support list that has the dtype accepts.
3. A report of a refusal refuses.
4. bfloat16 is accepted from A2 on wherever float16 is listed. So are views, copies, and operators
   that have no list.
5. Any other dtype that the support list omits is warned of, except in a backward pass. Some of
   these calls work.

Nearly all evidence is from A2. On the other chips, its refusals are warnings unless a source covers
them too. So are those of `operator-dtype` while `jit_compile` is on, since other kernels run then.
`make docs` writes this page."""

CREDIT = """\
The support lists are adapted from "PyTorch 2.11.0 native API support", by Huawei Technologies Co.,
Ltd., under [CC BY 4.0](https://creativecommons.org/licenses/by/4.0/): the lists for the function,
method and module forms of an operator are united. Only facts were taken from the other sources."""

GROUPS = {
    "ints": ["uint8", "int8", "int16", "int32", "int64"],
    "complex": ["complex64", "complex128"],
    "float8": ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"],
}
CASES = {
    "": "",
    "mask-index": " with a mask for an index",
    "mask-of-another-dtype": " with an `attn_mask` that is neither bool nor of the query's dtype",
    "rank-8": " with 8 dimensions",
    "not-float32-sum": ", except a float32 sum with `include_self`",
    "fractional-correction": " with a fractional `correction`",
    "scale-above-50": " when it shrinks more than 50 times",
}
OUTCOMES = {
    "missing-operator": "missing",
    "operator-dtype": "refused",
    "cpu-fallback": "runs on the CPU",
    "operator-rank": "warned of",
}
CLAIMS = _limits.claims()


def in_words(dtypes: list[str]) -> str:
    text = " ".join(dtypes) + " "
    for group, members in GROUPS.items():
        text = text.replace(" ".join(members) + " ", group + " ")
    return ", ".join(text.split())


def rows_of(name: str, chip: str) -> list[str]:
    limits = _limits.limits(name, chip)
    family = name.partition(".")[0]
    if name != family and limits == _limits.limits(family, chip):
        return []
    cited = {claim.source.id for claim in CLAIMS if {name, family} & set(claim.operators)}
    rows = []
    for argument, limit in limits.arguments.items():
        notes = [
            OUTCOMES[rule] + CASES[case] for case, rule in limits.cases.items() if not argument
        ]
        cells = [in_words(limit.refused), in_words(limit.doubted), "; ".join(notes)]
        if any(cells):
            subject = f"`{name}`" + (f" (`{argument}`)" if argument else "")
            rows.append(f"| {' | '.join([subject, *cells, ', '.join(sorted(cited))])} |")
    return rows


def main() -> None:
    everywhere = [claim for claim in CLAIMS if claim.source.id == "registrations"]
    names = {name for claim in CLAIMS if claim not in everywhere for name in claim.operators}
    families: dict[str, list[str]] = defaultdict(list)
    for family, chip in _limits.CHIPS.items():
        ordered = sorted(names, key=lambda name: (name.lstrip("_"), name))
        families["\n".join(row for name in ordered for row in rows_of(name, chip))].append(family)

    print(INTRODUCTION)
    for rows, alike in families.items():
        print(f"\n## {' and '.join(alike)}\n")
        if {"310P", "910A"} & set(alike):
            print("Besides these, every kernel refuses bfloat16.\n")
        print(f"| Operator | Refused | Warned of | Also | Sources |\n|---|---|---|---|---|\n{rows}")

    print("\n## Operators that run on the CPU\n\nOn every chip, besides those in its table:\n")
    on_cpu = ", ".join(f"`{name}`" for claim in everywhere for name in claim.operators)
    print(textwrap.fill(on_cpu + ".", 100, break_long_words=False))

    print(f"\n## Sources\n\n{CREDIT}\n\n| Source | What it is | Licence |\n|---|---|---|")
    for source in _limits.sources():
        title = f"[{source.id}]({source.link})" if source.link else source.id
        print(f"| {title} | {source.description}. | {source.licence} |")


if __name__ == "__main__":
    main()
