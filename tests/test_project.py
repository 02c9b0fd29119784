"""The Pythons that ranktop runs on, and what an installed copy holds."""

import shutil
import subprocess
import sys
import zipfile

import pytest
import tomlkit
from packaging.specifiers import SpecifierSet

from tests.cluster.hosts import CHECKOUT
from tests.cluster.needs import lacks, oldest_python, program
from tests.test_layout import PACKAGES


def test_node_code_loads_in_python_3_8():
    """Other tests run jobs in the oldest Python at hand. This one says if that is not 3.8."""
    version = subprocess.check_output([oldest_python(), "-V"], text=True)
    if not version.startswith("Python 3.8."):
        lacks("needs Python 3.8, on PATH as python3.8 or from pyenv")
    modules = [
        ".".join(path.relative_to(CHECKOUT).with_suffix("").parts)
        for path in (CHECKOUT / "probes/_node").rglob("[a-z]*.py")
        if path.stem != "sitecustomize"
    ]
    script = "; ".join(f"import {module}" for module in modules)
    subprocess.run([oldest_python(), "-B", "-S", "-c", script], cwd=CHECKOUT, check=True)


def test_pip_refuses_a_python_for_which_a_dependency_has_no_wheel():
    stated = tomlkit.parse((CHECKOUT / "pyproject.toml").read_text())["project"]["requires-python"]
    versions = [f"3.{minor}" for minor in range(9, 16)]
    assert list(SpecifierSet(stated).filter(versions)) == versions[1:-1]


@pytest.fixture
def source(tmp_path):
    """A repository of the files as they stand, apart from the checkout."""
    git, copy = program("git", "git"), tmp_path / "source"
    shutil.copytree(
        CHECKOUT, copy, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    )
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Test"]):
        subprocess.run([git, *words], cwd=copy, check=True)
    return copy


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_a_job_without_torch(user, source, tmp_path, origin):
    requirement = f"git+file://{source}"
    if origin == "wheel":
        subprocess.run([sys.executable, "-m", "build", "-o", tmp_path, source], check=True)
        (requirement,) = tmp_path.glob("*.whl")
        packed = {
            name for name in zipfile.ZipFile(requirement).namelist() if ".dist-info" not in name
        }
        files = (path for folder in PACKAGES for path in (source / folder).rglob("*.*"))
        assert packed == {f"ranktop/{path.relative_to(source)}" for path in files}
    environment = tmp_path / "env"
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    subprocess.run([environment / "bin/pip", "install", "-q", requirement], check=True)
    shutil.rmtree(source)
    user.executable = environment / "bin/ranktop"
    user.env["PATH"] = f"{environment / 'bin'}:/usr/bin:/bin"
    user.terminal("run -H n1,localhost count.py").expect("line ", times=4)
    assert user("stop").status == 0
    assert "the demo trains with torch" in user("demo").err
