"""Prints docs/operators.md from the operators' records.

Dtypes and limits are what each plan does with its examples, on tensors without data.
"""

import contextlib
import itertools
import logging
import os
import re
import textwrap
import warnings
from typing import Any

os.environ["ANYNPU_WAIVE"] = "missing-operator"  # The page covers every chip.

import torch
from operator_examples import examples
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_npu import _C
from torch_npu._records import Record, records

INTRODUCTION = """\
# Operators

Each is an attribute of `torch_npu`, unless its name starts with `anynpu.ops`. They have upstream's
schemas and run on both engines. None was compared with Ascend hardware. `make docs` writes this
page from the operators' records.

- Results are new and contiguous, unless they are arguments that the operator writes. An argument
  that overlaps a written one gives the value of separate ones. Two written ones must not overlap.
- An index in a tensor that is out of range raises, at the call or at the next wait.
- A backward pass raises if it needs a gradient that is not listed, a second derivative, or values
  that an operator has since overwritten.
- *Dtypes* are those of the usual forms of a call. *Limits* are [chip rules](chip-rules.md).
  *Not supported* arguments raise unless they have their default, and *hints* change no value.
"""
DTYPES = ["float32", "float16", "bfloat16", "int8", "uint8", "int32", "int64", "bool"]


def name_of(record: Record) -> str:
    space, _, name = record.name.partition("::")
    return f"anynpu.ops.{name}" if space == "anynpu" else name


def accepts(record: Record, arguments: dict[str, Any], names: list[str], dtype: str) -> bool:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(getattr(torch, dtype))

    changed = {name: tree_map_only(torch.Tensor, cast, arguments[name]) for name in names}
    with contextlib.suppress(RuntimeError):
        record.op(**arguments | changed)
        return True
    return False


def survey(record: Record) -> tuple[dict[str, set[str]], set[str]]:
    """The dtypes of each tensor argument, and the limits."""
    dtypes: dict[str, set[str]] = {}
    limits = set()
    for example in examples(record) if record.form != "label" else []:
        with FakeTensorMode(shape_env=ShapeEnv()) as mode:
            mode.static_shapes = True
        arguments = tree_map_only(torch.Tensor, mode.from_tensor, example.on("npu"))
        firsts = {name: tree_leaves(value)[:1] for name, value in arguments.items()}
        given = {
            name: one[0].dtype for name, one in firsts.items() if any(map(torch.is_tensor, one))
        }
        with mode:
            limits |= _C._limits_met_by(lambda: accepts(record, arguments, [], ""))  # noqa: B023
            # Each argument alone, and those of one dtype together.
            groups = {
                tuple(name for name in given if given[name] == dtype) for dtype in given.values()
            }
            for names, dtype in itertools.product(groups | {(name,) for name in given}, DTYPES):
                if accepts(record, arguments, list(names), dtype):
                    for name in names:
                        dtypes.setdefault(name, set()).add(dtype)
    order = [argument.name for argument in record.op._schema.arguments]
    return {name: dtypes[name] for name in order if name in dtypes}, limits - {"ignored-argument"}


def quoted(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def gradient_of(record: Record) -> str:
    if record.form != "opaque":
        return "that of the operators which it calls"
    if not record.differentiable:
        return "none"
    several = len(record.op._schema.returns) > 1
    results = f", through result {' and '.join(record.differentiable_results)}" * several
    return f"for {quoted(record.differentiable)}{results}"


def print_record(record: Record) -> None:
    signature = re.sub(r"^\w+::", "", str(record.op._schema))
    print("\n```text", textwrap.fill(signature, 100, subsequent_indent="    "), "```", sep="\n")
    print(f"\n{textwrap.fill(record.summary, 110, break_on_hyphens=False)}\n")
    dtypes, limits = survey(record)
    by_set: dict[str, list[str]] = {}
    for name, found in dtypes.items():
        text = "any" if len(found) == len(DTYPES) else ", ".join(d for d in DTYPES if d in found)
        by_set.setdefault(text, []).append(name)
    facts = {
        "Dtypes": "; ".join(f"{quoted(names)}: {text}" for text, names in by_set.items()),
        "Chips": f"{record.chips}. Gradient: {gradient_of(record)}",
        "Writes": quoted(record.writes * (record.form != "label")),
        "Limits": quoted(sorted(limits)),
        "Not supported": quoted(record.unsupported),
        "Hints": quoted(record.hints),
        "Deprecated": "" if record.deprecated is None else record.deprecated or "no successor",
    }
    for title, text in facts.items():
        if text:
            line = f"- {title}: {text}."
            print(textwrap.fill(line, 110, subsequent_indent="  ", break_on_hyphens=False))


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)  # PyTorch logs each refusal of fake tensors.
    public = [one for one in records() if one.summary and "anynpu::_" not in one.name]
    public.sort(key=lambda one: (one.family, name_of(one).lstrip("_"), one.name, one.overload))
    print(INTRODUCTION)
    print(
        " · ".join(f"[{family}](#{family})" for family in dict.fromkeys(r.family for r in public))
    )
    for family, members in itertools.groupby(public, lambda record: record.family):
        print(f"\n## {family}")
        for name, overloads in itertools.groupby(members, name_of):
            print(f"\n### {name}")
            for record in overloads:
                print_record(record)


if __name__ == "__main__":
    main()
