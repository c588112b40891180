"""The table of the standard operators' limits, and the evidence behind it."""

from typing import NamedTuple

from torch_npu import _C

# A chip of each family.
CHIPS = {
    "A2": "Ascend910B3",
    "A3": "Ascend910_9382",
    "950": "Ascend950DT_9582",
    "310P": "Ascend310P3",
    "310B": "Ascend310B1",
    "910A": "Ascend910A",
}
_MEANINGS = {
    "only": "takes only",
    "never": "refuses",
    "works": "is known to take",
    "lists": "is listed for",
    "fails": "was reported to refuse",
    "avoids": "may refuse",
    "lacks": "is missing",
    "cpu": "runs on the CPU",
}


class Source(NamedTuple):
    id: str
    licence: str  # Empty for a report.
    description: str
    link: str


class Claim(NamedTuple):
    """One line of src/runtime/rules/operators.txt, whose head explains the fields."""

    operators: list[str]
    argument: str
    chips: str
    strength: str
    dtypes: list[str]
    when: str
    source: Source
    rule: str

    def __str__(self) -> str:
        subject = ", ".join(self.operators) + (f" ({self.argument})" if self.argument else "")
        what = ", ".join(self.dtypes) or (f"for {self.when}" if self.when else "")
        sentence = f"{subject} {_MEANINGS[self.strength]} {what}".strip()
        return f"{sentence} [chips: {self.chips}; source: {self.source.id}]"


def sources() -> list[Source]:
    return [Source(**source) for source in _C._operator_sources()]


def claims(rule: str | None = None) -> list[Claim]:
    """All of the table, or the lines through which a call meets the rule with this id."""
    by_id = {source.id: source for source in sources()}
    every = [Claim(**{**row, "source": by_id[row["source"]]}) for row in _C._operator_claims()]
    return [claim for claim in every if rule in (None, claim.rule)]


class Limit(NamedTuple):
    """The dtypes of one argument, as the claims add up."""

    refused: list[str]
    doubted: list[str]
    supported: list[str]


class Limits(NamedTuple):
    arguments: dict[str, Limit]  # The first tensor's name is "".
    cases: dict[str, str]  # The rule that a kind of call meets. "" is every call.
    family: str  # The chip's.


def limits(name: str, chip: str) -> Limits:
    """Of an operator or an overload as the table names it, whatever the settings are."""
    found = _C._operator_limits(name.partition(".")[0], name, chip)
    arguments = {key: Limit(**limit) for key, limit in found["arguments"].items()}
    return Limits(arguments, found["cases"], found["family"])


def verdict(name: str, dtype: str, chip: str) -> str:
    """What the table makes of a call: accepts, warns, falls-back or refuses.

    `name` may end in a case, as in "index_put:mask-index".
    """
    operator, _, case = name.partition(":")
    known = limits(operator, chip)
    first, rules = known.arguments[""], {known.cases.get(""), known.cases.get(case)}
    whole = {rule["id"]: rule["chips"].split(", ") for rule in _C._chip_rules()}
    lacks_dtype = operator != "cast" and known.family in whole.get(dtype.partition("_")[0], ())
    if (
        dtype in first.refused
        or "missing-operator" in rules
        or (lacks_dtype and dtype == "bfloat16")
    ):
        return "refuses"
    if "cpu-fallback" in rules:
        return "falls-back"
    return "warns" if dtype in first.doubted or lacks_dtype else "accepts"
