"""What a release refuses."""

import runpy
import zipfile
from pathlib import Path

import pytest

release = runpy.run_path(str(Path(__file__).parents[2] / "release.py"))


def test_the_changelog_must_begin_with_the_version(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[project]\nversion = "0.2.0"\n')
    (tmp_path / "CHANGELOG.md").write_text("# Changelog\n\n## Unreleased\n\n## 0.2.0\n")
    with pytest.raises(SystemExit, match="begins with Unreleased"):
        release["check_version"](tmp_path)
    (tmp_path / "CHANGELOG.md").write_text("# Changelog\n\n## 0.2.0\n")
    release["check_version"](tmp_path)


def test_a_wheel_must_have_both_compiled_parts(tmp_path):
    wheel = tmp_path / "farcall.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("farcall/_extension.cpython-311-x86_64-linux-gnu.so", "")
    with pytest.raises(SystemExit, match="lacks core__mypyc"):
        release["check_compiled"](wheel)
