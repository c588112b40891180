"""`anynpu explain`: what a rule says, why we believe it, and how to get past it."""

import argparse
import re

from anynpu._check import rules, terminal
from anynpu._check.rules import Rule
from anynpu._check.sources import SOURCES

_MAX_CLAIMS = 40
_EFFECTS = {
    "enforced": "A program behaves as on the chip, or raises where that goes wrong silently.",
    "manual": "A program is warned once for each call site, and gets PyTorch's result.",
    "hazard": "Only the sanitizer looks for it.",
}
_BASES = {
    "enforced": "torch_npu's or op-plugin's source or tests, or a public error report.",
    "manual": "Only a manual or a support list states it, so the chip may allow more.",
    "hazard": "The order that streams and events guarantee, which is the same as in CUDA.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rule", nargs="?", help="an id, as in `[chip rule max-rank]`")
    parser.add_argument("operator", nargs="?", help="show the evidence for this ATen operator only")
    parser.set_defaults(run=run, refuse=parser.error)


def run(options: argparse.Namespace) -> int:
    if options.rule is None:
        width = max(map(len, rules.by_id()))
        for rule in rules.by_id().values():
            print(f"{rule.id:<{width}}  {rule.severity:<7}  {rule.chips}")
        return 0
    # People paste the id with what surrounds it in a message.
    name = re.sub(r"^(error|warning)?\[(chip rule )?|\]:?$", "", options.rule.strip().lower())
    if name not in rules.by_id():
        options.refuse(rules.why_unknown(name))
    if message := rules.settings_error():
        options.refuse(message)
    print(_describe(rules.by_id()[name], _from_the_table(name, options.operator)))
    return 0


def _from_the_table(rule: str, operator: str | None) -> list[str]:
    """The table's lines behind the rule, and then their sources."""
    from anynpu import _limits

    claims = _limits.claims(rule)
    if operator is not None:
        wanted = re.sub(r"^(torch\.|aten::)", "", operator).partition(".")[0].rstrip("_")
        claims = [
            claim._replace(operators=names)
            for claim in _limits.claims()  # What speaks for a dtype is evidence too.
            if (names := [n for n in claim.operators if n.partition(".")[0].rstrip("_") == wanted])
        ]
        if not claims:
            return [f"The table of operators has no line for {terminal.printable(operator)}."]
    lines = [str(claim) for claim in claims[:_MAX_CLAIMS]]
    if len(claims) > _MAX_CLAIMS:
        rest = terminal.counted(len(claims) - _MAX_CLAIMS, "more line")
        lines.append(f"And {rest}: `anynpu explain {rule} OPERATOR` shows an operator's.")
    for source in dict.fromkeys(claim.source for claim in claims):
        licence = f" ({source.licence})" if source.licence else ""
        lines.append(f"{source.id}{licence}: {source.description}. {source.link}".strip())
    return lines


def _describe(rule: Rule, table: list[str]) -> str:
    sections = {
        "On Ascend": [rule.summary],
        "Here": [_EFFECTS[rule.kind]],
        "Fix": [rule.remedy],
        "Evidence (none of it was checked on Ascend hardware)": [
            _BASES[rule.kind],
            *SOURCES.get(rule.id, ()),
            *table,
        ],
        "To waive it": [
            f"everywhere: ANYNPU_WAIVE={rule.id}",
            f'in some files: "PATTERN" = ["{rule.id}"] under [tool.anynpu.check.waive-by-path] in '
            "pyproject.toml",
        ],
    }
    parts = [f"{rule.severity}[{rule.id}], on chips: {rule.chips}"]
    for title, lines in sections.items():
        parts.append("\n".join([f"{title}:", *(terminal.wrapped(line, "  ") for line in lines)]))
    return "\n\n".join(parts)
