"""The registry of every change to PyTorch that it has no hook for.

    Patch("why no hook will do").set(torch.Tensor, name=replacement)

A test fails on a change that is made in any other way.
"""

from collections.abc import Callable, Iterable
from typing import Any

_ABSENT = object()


class Patch:
    """The changes that one reason calls for. They last until `undo`, or to the end of a `with`."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.attributes: list[tuple[object, str]] = []
        self._undoes: list[Callable[[], object]] = []
        in_force.append(self)

    def set(self, owner: object, /, **values: object) -> "Patch":
        """Replaces or adds attributes of a module, a class or another object."""
        for name, value in values.items():
            self._undoes.append(_restorer(owner, name))
            self.attributes.append((owner, name))
            setattr(owner, name, value)
        return self

    def add(self, table: Any, entries: Iterable[Any]) -> "Patch":
        """Extends a list, a set or a dict, for good."""
        table.update(entries) if isinstance(table, dict | set) else table.extend(entries)
        return self

    def remove(self, table: dict[Any, Any], key: object) -> Any:
        """Takes an entry out of a dict for good, and returns it or None."""
        return table.pop(key, None)

    def undo(self) -> None:
        """Gives the attributes what they had."""
        while self._undoes:
            self._undoes.pop()()
        in_force.remove(self)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


in_force: list[Patch] = []


def _restorer(owner: object, name: str) -> Callable[[], object]:
    own = vars(owner).get(name, _ABSENT)
    return lambda: delattr(owner, name) if own is _ABSENT else setattr(owner, name, own)
