"""The manual's examples run, its commands and links exist, and its generated pages are current."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, run_process

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    return [pytest.param(page, id=page.stem) for page in PAGES if blocks(page, language)]


def run_in(folder, *command):
    for name in ("examples", "benchmarks"):
        (folder / name).symlink_to(ROOT / name)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", pages_with("python"))
def test_the_examples_run(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    run_in(tmp_path, sys.executable, "page.py")


@pytest.mark.parametrize("page", pages_with("sh"))
def test_the_commands_run(page, tmp_path):
    # `make test` is what runs this very test, so make only says what it would do.
    dry_make = f'make() {{ command make --dry-run -C "{ROOT}" "$@"; }}\n'
    run_in(tmp_path, "bash", "-euc", dry_make + "\n".join(blocks(page, "sh")))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_what_a_page_names_exists(page):
    text = page.read_text()
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    for target in re.findall(r"(?<!\[)\]\((?!\w+:)([^)#]+)", prose):
        assert (page.parent / target).exists(), target
    folders = "benchmarks|docs|examples|include|python|src|tests|tools"
    for path in re.findall(rf"[` ]((?:{folders})/[\w./-]*\w)[` ]", text):
        assert (ROOT / path).exists(), path
    for target in set(re.findall(r"`make ([a-z-]+)", text)):
        subprocess.run(["make", "--dry-run", target], cwd=ROOT, capture_output=True, check=True)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"{page.relative_to(ROOT)})" not in readme] == []


@pytest.mark.parametrize("name", ["chip-rules", "operator-limits", "operators", "compatibility"])
def test_a_generated_page_is_current(name):
    if name == "compatibility":
        pytest.importorskip("expecttest", reason="torch_npu.testing needs it")
    page = run_process(ROOT / f"tools/{name.replace('-', '_')}_page.py").stdout
    assert page == (ROOT / f"docs/{name}.md").read_text(), "run `make docs`"
