"""Other versions of ranktop, which a test user runs with today's interpreter."""

import shutil
import subprocess
import sys
from contextlib import contextmanager

from tests.cluster.hosts import CHECKOUT
from tests.cluster.needs import lacks, program

RELEASE = "ba463c3"
PACKAGES = ("launchers", "probes", "tui")


def released_source(folder):
    """From the checkout's history."""
    command = [program("git", "git"), "-C", CHECKOUT, "archive", RELEASE, *PACKAGES]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        lacks(f"needs commit {RELEASE} in the checkout's history")
    (folder / "ranktop").mkdir(parents=True)
    subprocess.run(["tar", "-xC", folder / "ranktop"], input=archive.stdout, check=True)
    return folder


def copy_of_source(folder):
    for package in PACKAGES:
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(CHECKOUT / package, folder / "ranktop" / package, ignore=ignore)
    return folder


@contextmanager
def running(user, source):
    """The user's commands, and the supervisors that they start, are of that source."""
    script = user.project.with_name("other-ranktop")
    script.write_text(
        f"#!{sys.executable}\nimport sys\nfrom ranktop.tui._cli import main\n"
        f"assert main.__file__.startswith({str(source)!r})\nsys.exit(main.main())\n"
    )
    script.chmod(0o700)
    usual = user.executable, user.env
    user.executable, user.env = script, {**user.env, "PYTHONPATH": str(source)}
    try:
        yield
    finally:
        user.executable, user.env = usual
