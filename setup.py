"""Adds the modules that mypyc compiles to the build. All else is in `pyproject.toml`."""

import contextlib
import re
import runpy
import shutil
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

WORK = Path("build/mypyc")
# mypyc needs no types from these, which an isolated build lacks and which would take minutes to check.
MYPY_CONFIG = """
[mypy]
ignore_missing_imports = True
follow_imports = silent
[mypy-torch.*,numpy.*,cloudpickle.*,cryptography.*]
follow_imports = skip
follow_imports_for_stubs = True
"""

_DIRECT_CALLS = ["-fvisibility=hidden", "-fno-plt"]  # Without these, each call of a C function takes a detour.
_FREE_THEN_STORE = r"CPy_DECREF(?:_NO_IMM)?\((?P<field>.+->\w+)\);\n(?P<end_of_if> *}\n)? *(?P=field) = (?P<value>.+);"
_ANY_FREE_OF_A_FIELD = r"CPy_X?(?:DECREF|DecRef)\w*\(.+->\w+\);"


def store_before_freeing(source: Path) -> None:
    """mypyc frees an attribute's old value first. A destructor may let other threads run, and they would read it."""
    text = re.sub(_FREE_THEN_STORE, r"\g<end_of_if>Py_XSETREF(\g<field>, \g<value>);", source.read_text())
    if re.search(_ANY_FREE_OF_A_FIELD, text):
        raise RuntimeError("This mypyc assigns attributes in a way that farcall does not know. Build with mypy 2.5.")
    source.write_text(text)


def core_extensions() -> list[Extension]:
    from mypyc.build import mypycify

    core = runpy.run_path("package/_compiled/__init__.py")
    package = f"farcall._compiled.{core['build_name'](Path)}"
    shutil.rmtree(WORK / "farcall", ignore_errors=True)
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree("package", WORK / "farcall", ignore=ignored)
    for folder in ("backends", "rref", "rpc"):
        shutil.copytree(folder, WORK / "farcall" / folder, ignore=ignored)
    (WORK / "mypy.ini").write_text(MYPY_CONFIG)
    sources = [f"farcall/{module.replace('.', '/')}.py" for module in core["MODULES"]]
    with contextlib.chdir(WORK):
        library, *stubs = mypycify(sources, group_name=f"{package}.{core['LIBRARY']}", opt_level="3", debug_level="0")
        for source in library.sources:
            store_before_freeing(Path(source))
    for stub in stubs:
        stub.name = f"{package}.{core['stub_name'](stub.name.removeprefix('farcall.'))}"
    for extension in (library, *stubs):
        extension.optional = True
        extension.extra_compile_args = [flag for flag in extension.extra_compile_args if flag != "-Werror"]
        extension.extra_compile_args.extend(_DIRECT_CALLS)
        extension.sources = [str(WORK / path) for path in extension.sources]
        extension.depends = [str(WORK / path) for path in extension.depends]
        extension.include_dirs = [str(WORK / path) for path in extension.include_dirs]
    return [library, *stubs]


class BuildWithCore(build_ext):
    def run(self) -> None:
        """The C is generated only now, so that making an sdist or reading the metadata stays quick."""
        super().run()
        self.distribution.ext_modules = core_extensions()
        core = build_ext(self.distribution)
        core.build_lib = self.build_lib
        core.build_temp = self.build_temp
        core.inplace = self.inplace
        core.parallel = True
        core.ensure_finalized()
        if core.inplace:
            Path(core.get_ext_fullpath(core.extensions[0].name)).parent.mkdir(exist_ok=True)
        core.run()


setup(cmdclass={"build_ext": BuildWithCore})
