"""The chip rules and hazards, read without the seconds that loading PyTorch takes."""

import ctypes
import difflib
import functools
import os
from typing import NamedTuple

from anynpu import _cann
from anynpu._check.findings import Severity

# Ascend itself only warns of these, and the program goes on with a sound result.
_HARMLESS = frozenset({"float64-cast"})


class Rule(NamedTuple):
    id: str
    chips: str
    kind: str  # "enforced", "manual" or "hazard".
    summary: str
    remedy: str

    @property
    def severity(self) -> Severity:
        return "warning" if self.kind == "manual" else severity_of(self.id, "error")


def severity_of(rule: str, as_found: Severity) -> Severity:
    return "warning" if rule in _HARMLESS else as_found


@functools.cache
def by_id() -> dict[str, Rule]:
    rules = (Rule(*line.split("\t")) for line in _text_from("anynpu_rule_table").splitlines())
    return {rule.id: rule for rule in rules}


def why_unknown(rule: str) -> str:
    close = difflib.get_close_matches(rule, by_id(), n=1)
    advice = f"Did you mean {close[0]!r}?" if close else "`anynpu explain` lists them."
    return f"there is no rule {rule!r}. {advice}"


def settings_error() -> str:
    """What is wrong with the environment's ANYNPU_ variables, if anything."""
    return _text_from("anynpu_settings_error")


def _text_from(name: str) -> str:
    function = ctypes.CDLL(str(_cann.home() / "lib64/libanynpu.so"))[name]
    function.restype = ctypes.c_char_p
    return os.fsdecode(function() or b"")
