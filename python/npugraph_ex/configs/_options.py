"""Groups of settings that refuse a name or a value that Ascend's would."""

import dataclasses
from collections.abc import Iterator
from typing import Any

_SWITCH = (True, False)


def one_of(*choices: object) -> Any:
    """The first is the default."""
    return dataclasses.field(default=choices[0], metadata={"choices": choices})


@dataclasses.dataclass
class Options:
    """Subclasses are dataclasses, whose fields are the settings."""

    def __setattr__(self, name: str, value: object) -> None:
        fields = {field.name: field for field in dataclasses.fields(self)}
        if name not in fields:
            raise ValueError(
                f"{type(self).__name__} has no option {name!r}. It has: {', '.join(fields)}"
            )
        field = fields[name]
        choices = _SWITCH if isinstance(field.default, bool) else field.metadata.get("choices")
        if choices is not None and value not in choices:
            raise ValueError(f"The option {name} must be one of {list(choices)}, got {value!r}")
        super().__setattr__(name, value)

    def _changes(self) -> Iterator[tuple[str, Any]]:
        """The settings that differ from their defaults, by dotted names."""
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Options):
                yield from ((f"{field.name}.{name}", inner) for name, inner in value._changes())
            elif value != field.default:
                yield field.name, value

    def _backend_options(self) -> dict[str, Any]:
        """As `torch.compile(backend="npugraph_ex")` takes them."""
        return dict(self._changes())
