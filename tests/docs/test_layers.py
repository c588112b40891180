"""Each layer includes only those before it, as the architecture page says."""

import re

import pytest

from support import ROOT

PYTORCH = r"<(ATen|c10|torch)/"
PYTHON = r"<(pybind11/|Python\.h)"
FORBIDDEN = {
    "runtime": rf'"(ops|acl|torch|python)/|{PYTORCH}|{PYTHON}',
    "ops": rf'"(acl|torch|python)/|{PYTORCH}|{PYTHON}',
    "acl": rf'"(torch|python)/|{PYTORCH}|{PYTHON}',
    "torch": rf'"python/|{PYTHON}|<.*cuda',
}


@pytest.mark.parametrize("layer", FORBIDDEN)
def test_a_layer_reaches_into_none_after_it(layer):
    includes = [
        (path.name, line)
        for path in (ROOT / "src" / layer).rglob("*.*")
        for line in re.findall(r"^#include (.*)", path.read_text(), re.MULTILINE)
    ]
    assert includes
    assert [found for found in includes if re.match(FORBIDDEN[layer], found[1])] == []


def stated_order(layer):
    """The folders of a layer, from its row in the architecture page."""
    page = (ROOT / "docs/architecture.md").read_text()
    (row,) = re.findall(rf"^\| `src/{layer}/` \|(.*)\|$", page, re.MULTILINE)
    return re.findall(r"`(\w+)`", row)


@pytest.mark.parametrize("layer", ["runtime", "acl", "torch"])
def test_a_folder_reaches_into_none_after_it(layer):
    root, order = ROOT / "src" / layer, stated_order(layer)
    assert set(order) == {path.name for path in root.iterdir() if path.is_dir()} - {"include"}

    def rank(path):
        folder, _, rest = path.partition("/")
        if rest:
            return order.index(folder)
        return len(order) if layer == "torch" and path.startswith(("backend.", "guard.")) else -1

    upward = [
        (name, header)
        for path in root.rglob("*.*")
        if not (name := path.relative_to(root).as_posix()).startswith(("include/", "CMake"))
        for header in re.findall(rf'^#include "{layer}/(.*)"', path.read_text(), re.MULTILINE)
        if rank(header) > rank(name)
    ]
    assert upward == []
