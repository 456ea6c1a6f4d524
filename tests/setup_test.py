"""What setup.py packs, and asks pip for. `make check-wheel check-install` do the real installs."""

import email
import json
import os
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import setuptools

from tests.helpers import ROOT

FILES = [
    *("setup.py", "configure.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"),
    *("tools/__init__.py", "tools/op_library.py", "mxrec/__init__.py", "mxrec/py.typed"),
    "_mxrec_command.py",
]
TENSORFLOW = """
from types import SimpleNamespace
sysconfig = SimpleNamespace(get_include=str, get_lib=str, get_compile_flags=list)
"""

LIBRARIES = "absl-py", "filelock>=4", "fsspec>=2025", "ml-dtypes", "msgspec>=0.19", "rich"


class Install:
    """A user's empty environment, and a build's own packages on PYTHONPATH, as pip has them."""

    def __init__(self, folder):
        self.source, self.isolated = folder / "source", folder / "isolated"
        for file in FILES:
            (self.source / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(ROOT / file, self.source / file)
        self.isolated.mkdir()
        for pattern in "setuptools*", "_distutils_hack":
            for path in Path(setuptools.__file__).parents[1].glob(pattern):
                (self.isolated / path.name).symlink_to(path)
        venv.create(folder / "user", symlinks=True)
        self.python = folder / "user/bin/python"
        [self.users] = folder.glob("user/lib/*/site-packages")

    def call(self, hook, **variables):
        code = f"import json, setuptools.build_meta as m; print(json.dumps(m.{hook}))"
        result = subprocess.run(
            [self.python, "-c", code],
            cwd=self.source,
            env={"PYTHONPATH": str(self.isolated), **variables},
            capture_output=True,
            text=True,
            check=False,
        )
        if result.returncode != 0:
            raise RuntimeError(result.stderr)
        return json.loads(result.stdout.splitlines()[-1])

    def requirements(self, **variables):
        folder = self.source / self.call("prepare_metadata_for_build_wheel('.')", **variables)
        metadata = email.message_from_string((folder / "METADATA").read_text())
        return [line for line in metadata.get_all("Requires-Dist") if "extra" not in line]


@pytest.fixture
def install(tmp_path):
    return Install(tmp_path)


def add_tensorflow(folder, package, version):
    (folder / "tensorflow.py").write_text(f"__version__ = {version!r}{TENSORFLOW}")
    record = folder / f"{package.replace('-', '_')}-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    (record / "top_level.txt").write_text("tensorflow\n")


def test_an_empty_environment_gets_the_tensorflow_of_the_build(install):
    assert install.call("get_requires_for_build_wheel()") == [
        "tensorflow==2.21.*" if sys.version_info < (3, 14) else "tensorflow==2.22.*",
        "numpy<2.6",
    ]
    add_tensorflow(install.isolated, "tensorflow", "2.21.0")
    assert install.requirements() == [
        "tensorflow==2.21.*",
        "numpy<2.6",
        "keras<4,>=3.15",
        *LIBRARIES,
    ]


@pytest.mark.parametrize("minor", [10, 15])
def test_a_python_with_no_tensorflow_is_told_which_have_one(monkeypatch, minor):
    monkeypatch.syspath_prepend(ROOT)
    import configure

    monkeypatch.setattr(configure, "sys", SimpleNamespace(version_info=(3, minor), exit=sys.exit))
    with pytest.raises(SystemExit, match=rf"This is Python 3.{minor}, .* 3.11 to 3.14\."):
        configure.default_requirements()


def test_a_users_tensorflow_is_built_for_and_kept(install):
    add_tensorflow(install.users, "tensorflow-cpu", "2.17.1")
    assert install.call("get_requires_for_build_wheel()") == []
    add_tensorflow(install.isolated, "tensorflow", "2.21.0")
    assert install.requirements()[:2] == ["tensorflow-cpu==2.17.*", "keras!=3.16.0,<4,>=3.15"]


@pytest.mark.parametrize(
    ("version", "message"),
    [(None, "no TensorFlow to build for"), ("2.9.3", "2.16 or later"), ("2.21.0", "set CXX")],
)
def test_a_build_says_what_it_lacks(install, version, message):
    if version:
        add_tensorflow(install.users, "tensorflow", version)
    with pytest.raises(RuntimeError, match=message):
        install.call("build_wheel('dist')", CXX="no-such-compiler")


def test_a_wheel_of_given_libraries_holds_just_those_and_requires_no_tensorflow(install, tmp_path):
    for versions in ["2.19"], ["2.16", "2.21"]:
        libraries = [tmp_path / f"_ops_tf{version}.so" for version in versions]
        for library in libraries:
            library.write_text(library.name)
        variables = {"MXREC_OPS_LIBRARIES": os.pathsep.join(map(str, libraries))}
        name = install.call("build_wheel('dist')", **variables)
    assert "-py3-none-" in name
    with zipfile.ZipFile(install.source / "dist" / name) as wheel:
        packed = {file: wheel.read(file) for file in wheel.namelist() if file.endswith(".so")}
        assert packed == {f"mxrec/{path.name}": path.read_bytes() for path in libraries}
        assert "mxrec/py.typed" in wheel.namelist()
    assert install.requirements(**variables) == ["numpy<2.6", "keras!=3.16.0,<4,>=3.15", *LIBRARIES]


def test_the_extra_brings_a_tensorflow_that_the_wheel_has(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from tools.environment import TENSORFLOWS

    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    minors = [int(version.removeprefix("2.")) for version in TENSORFLOWS]
    assert minors == list(range(minors[0], minors[-1] + 1))
    assert extras["tensorflow"] == [f"tensorflow>=2.{minors[0]},<2.{minors[-1] + 1}"]
