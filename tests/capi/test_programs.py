"""The installed tree as compilers, shells and whole programs see it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from acl_library import cann_home

from anynpu import _cann
from support import ROOT, run_process

HERE = Path(__file__).parent
EXAMPLE = ROOT / "examples" / "permute_with_ep_grad"
EXAMPLE_OUTPUT = "tokens_grad: 10 20 1001 2002 100 200\nprobs_grad: 0.2 0 0.4 0.1 0 0.3\n"
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
ENV_COMMAND = 'eval "$("$PYTHON" -m anynpu env)"'


def run(*command, cwd=None, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # For pip's cmake.
    environment = os.environ | {"PATH": path, "PYTHON": sys.executable} | variables
    done = subprocess.run(
        command,
        cwd=cwd,
        env=environment,
        capture_output=True,
        errors="surrogateescape",
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def package_in(directory):
    """A copy of the command's modules over the tree under test, as a wheel would install them."""
    package = directory / "anynpu"
    shutil.copytree(Path(_cann.__file__).parent, package, ignore=shutil.ignore_patterns("cann"))
    shutil.copytree(cann_home(), package / "cann")
    return package


@pytest.mark.parametrize(("compiler", "standard"), [("cc", "c99"), ("c++", "c++11")])
def test_each_header_stands_alone_and_may_repeat(tmp_path, compiler, standard):
    include = cann_home() / "include"
    for header in include.glob("*/*.h"):
        line = f"#include <{header.relative_to(include)}>\n"
        (tmp_path / f"{header.stem}.c").write_text(f"{line}{line}aclError status = ACL_SUCCESS;\n")
    sources = list(tmp_path.iterdir())
    assert len(sources) == 38
    run(compiler, f"-std={standard}", *STRICT, "-fsyntax-only", f"-I{include}", *sources)


@pytest.mark.parametrize("name", ["ascendcl", "nnopbase", "opapi", "opapi_transformer", "hccl"])
def test_a_library_exports_just_what_its_headers_declare(acl, name):
    table = run("nm", "--dynamic", "--defined-only", cann_home() / "lib64" / f"lib{name}.so")
    exported = {line.split()[-1] for line in table.splitlines()}
    assert exported == acl.exports.get(name.removesuffix("_transformer"), set())


def test_the_tree_has_version_files_and_no_links():
    assert not [path for path in cann_home().rglob("*") if path.is_symlink()]
    (info,) = {path.read_text() for path in cann_home().rglob("ascend_*_install.info")}
    assert f"\nversion={_cann.version()}\n" in info
    assert (cann_home() / "driver" / "version.info").read_text().startswith("Version=2")


def test_a_c_program_needs_neither_python_nor_pytorch(tmp_path):
    libraries, program = cann_home() / "lib64", tmp_path / "lifecycle"
    link = f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lopapi", "-lnnopbase", "-lascendcl"
    source = f"-I{cann_home()}/include", HERE / "lifecycle.c"
    run("cc", "-std=c99", *STRICT, *source, "-pthread", *link, "-o", program)
    assert run(program, ANYNPU_DEVICES="2", ANYNPU_CHIP="Ascend310B1") == "done\n"
    needed = [line.split()[0] for line in run("ldd", program).splitlines()]
    assert "libanynpu.so" in needed
    assert not [name for name in needed if any(w in name for w in ("python", "torch", "c10"))]


def test_the_example_builds_as_it_would_against_cann(tmp_path):
    shutil.copy(EXAMPLE / "main.cpp", tmp_path)
    script = f"""{ENV_COMMAND} &&
        c++ -std=c++11 main.cpp -I"$ASCEND_HOME_PATH/include" -L"$ASCEND_HOME_PATH/lib64" \\
            -lopapi -lopapi_transformer -lascendcl -lnnopbase -lpthread -lhccl && ./a.out"""
    assert run("sh", "-c", script, cwd=tmp_path) == EXAMPLE_OUTPUT


def test_the_example_builds_with_the_cmake_package_after_a_move(tmp_path):
    prefix = shutil.copytree(cann_home(), tmp_path / "site packages" / "anynpu" / "cann")
    source = shutil.copytree(EXAMPLE, tmp_path / "source")
    run("cmake", "-S", source, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path / "build")
    assert run(tmp_path / "build" / "permute_with_ep_grad") == EXAMPLE_OUTPUT


@pytest.mark.parametrize("before", ["", "/opt/lib"])
def test_env_survives_any_path_and_a_second_eval(tmp_path, before):
    directory = tmp_path / 'it\'s "a" $HOME `pwd` *[x]\n\\ \udcff'
    home = package_in(directory) / "cann"
    # Without site-packages, so that neither the installed package nor torch can be imported.
    once = 'eval "$("$PYTHON" -S -m anynpu env)"'
    script = f'set -eu; {once}; {once}; printf "%s|" "$ASCEND_HOME_PATH" "$LD_LIBRARY_PATH"'
    output = run("sh", "-c", script, cwd=directory, LD_LIBRARY_PATH=before)
    assert output == f"{home}|{home}/lib64{before and ':'}{before}|"


def test_env_explains_what_it_cannot_do(tmp_path):
    directory = tmp_path / "a:b"
    package = package_in(directory)
    script = '! "$PYTHON" -S -m anynpu env 2>&1'
    assert "cannot hold a path with ':'" in run("sh", "-c", script, cwd=directory)
    shutil.rmtree(package / "cann")
    assert "install the package" in run("sh", "-c", script, cwd=directory)


def test_pytorch_shares_its_streams():
    assert run_process(HERE / "share_stream.py", ANYNPU_DEVICES=2).stdout == "done\n"
