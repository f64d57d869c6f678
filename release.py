"""Builds a release in `dist`: python release.py PYTHON..."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent
COMPILED_PARTS = ("_extension", "core__mypyc")


def check_version(root: Path) -> None:
    version = tomllib.loads((root / "pyproject.toml").read_text())["project"]["version"]
    newest = re.findall(r"^## (\S+)", (root / "CHANGELOG.md").read_text(), re.MULTILINE)[0]
    if newest != version:
        sys.exit(f"pyproject.toml has version {version}, and CHANGELOG.md begins with {newest}. Give both the new one.")


def check_compiled(wheel: Path) -> None:
    """An install goes on if the compiler fails, and a release must not."""
    with zipfile.ZipFile(wheel) as archive:
        libraries = [Path(name).name.partition(".")[0] for name in archive.namelist() if name.endswith(".so")]
    for part in COMPILED_PARTS:
        if part not in libraries:
            sys.exit(f"{wheel.name} lacks {part}. Install a C compiler, and that Python's headers.")


def run(*command: str | Path) -> None:
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # auditwheel needs patchelf.
    subprocess.run(command, check=True, env=os.environ | {"PATH": search_path})


def main(pythons: list[str]) -> None:
    check_version(ROOT)
    dist = ROOT / "dist"
    shutil.rmtree(dist, ignore_errors=True)
    run(sys.executable, "-m", "build", "--sdist", "--outdir", dist, ROOT)
    (sdist,) = dist.iterdir()
    for python in pythons:
        with tempfile.TemporaryDirectory() as folder:
            run(python, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", "--wheel-dir", folder, sdist)
            (wheel,) = Path(folder).iterdir()
            check_compiled(wheel)
            run(sys.executable, "-m", "auditwheel", "repair", "--wheel-dir", dist, wheel)


if __name__ == "__main__":
    main(sys.argv[1:])
