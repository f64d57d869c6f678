"""What `pip install` does with an sdist, with a compiler and without, and what type checkers make of the result."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
UNDER_PYTEST = """
import farcall
from farcall import rpc
from torch.distributed.rpc import RRef

def test_it():
    assert RRef is rpc.RRef
    assert "/site/farcall/" in rpc.__file__
    assert not farcall._why_interpreted
"""
WRONG = 'from farcall import rpc\n\nrpc.rpc_sync("w", len, args=("text",)).upper()\n'


def build_wheel(folder, **environment):
    ignored = shutil.ignore_patterns(".*", "build", "tests", "__pycache__", "*.so", "*.egg-info")
    source = shutil.copytree(ROOT, folder / "source", ignore=ignored)
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation"], cwd=source, env=os.environ | environment, check=True
    )
    with zipfile.ZipFile(*source.glob("dist/*.whl")) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


@pytest.mark.compiled
@pytest.mark.timeout(600)
def test_the_sdist_builds_a_wheel_that_can_run_pytest(tmp_path):
    site = build_wheel(tmp_path)
    assert [*site.rglob("_extension*.so")]
    assert (site / "farcall/boot/sitecustomize.py").exists()
    # pytest loads the modules of a plugin's wheel through a finder of its own.
    (tmp_path / "test_it.py").write_text(UNDER_PYTEST)
    command = [Path(sys.executable).with_name("farcall"), "run", "pytest", "-q", "test_it.py"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True)


@pytest.mark.timeout(300)
def test_it_builds_without_a_compiler_and_has_types_for_mypy_and_pyright(tmp_path):
    site = build_wheel(tmp_path, CC=str(tmp_path / "no-compiler"))
    assert not [*site.rglob("*.so")]
    project = tmp_path / "project"
    project.mkdir()
    shutil.copy(Path(__file__).with_name("typed_program.py"), project / "right.py")
    (project / "wrong.py").write_text(WRONG)

    def check(*words):
        environment = os.environ | {"PYTHONPATH": str(site), "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
        command = [sys.executable, "-m", *words, "right.py", "wrong.py"]
        return subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True).stdout

    by_mypy = check("mypy", "--strict", "--no-error-summary")
    assert by_mypy == 'wrong.py:3: error: "int" has no attribute "upper"  [attr-defined]\n'
    by_pyright = json.loads(check("pyright", "--outputjson", "--pythonpath", sys.executable))["generalDiagnostics"]
    assert [(Path(each["file"]).name, each["rule"]) for each in by_pyright] == [
        ("wrong.py", "reportAttributeAccessIssue")
    ], by_pyright
