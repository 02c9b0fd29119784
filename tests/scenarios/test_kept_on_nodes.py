"""What one launch leaves on a node for the next."""

import pytest

pytestmark = pytest.mark.slow

# Its keeper is a fork of the agent, and must be as if it had been started on its own.
JOB = """
    import os
    keeper, spool = f"/proc/{os.getppid()}", os.environ["RANKTOP_SPOOL"]
    assert "RANKTOP_ROOM" not in os.environ
    assert f"RANKTOP_SPOOL={spool}" in open(f"{keeper}/environ").read().split("\\0")
    assert open(f"{keeper}/cmdline").read().rstrip("\\0") == "rank_keeper\\0" + os.environ["RANK"]
    assert spool not in [os.path.realpath(f"{keeper}/fd/{n}") for n in os.listdir(f"{keeper}/fd")]
"""


def test_code_is_sent_again_only_if_the_node_has_not_kept_the_same(user, isolated):
    user.write("job.py", JOB)
    disk = isolated.seen_from_outside(user.project / "disk", "n1")
    setup = f"export RANKTOP_SPOOL_DIR={user.project}/disk"
    code = disk / "ranktop-0" / "kept-code"

    def launch():
        result = user("run --plain -H n1 -n 2 --setup", setup, "job.py")
        assert result.status == 0, result
        return code.stat().st_ino, code.stat().st_mtime_ns

    assert user("check -H n1 --setup", setup).status == 0
    assert not list(disk.glob("ranktop-0/kept-*"))
    first = launch()
    assert launch() == first
    sound = code.read_bytes()
    code.write_bytes(sound.replace(b"the plan never reached", b"the plan never reachet"))
    assert code.read_bytes() != sound
    launch()
    assert code.read_bytes() == sound


def test_a_launch_survives_the_death_of_the_fork_that_was_to_be_its_agent(user):
    user.write("job.py", JOB)
    # The checks start a Python to look for torch, at a time when that fork is waiting.
    killer = """
        import os, psutil
        for sibling in psutil.Process().parent().children() * ("RANK" not in os.environ):
            if "ranktop_node.link" in " ".join(sibling.cmdline()):
                sibling.kill()
                open("killed", "w").close()
    """
    folder = user.write("early/sitecustomize.py", killer).parent
    result = user(f"run --plain -H n1 -e PYTHONPATH={folder} job.py")
    assert result.status == 0 and (user.project / "killed").exists(), result
