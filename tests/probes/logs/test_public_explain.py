"""`ranktop.probes`, as a program uses it."""

import gzip
import subprocess
import sys

import pytest

from ranktop import probes
from tests.probes.logs.lines import OUT_OF_MEMORY, PEER_CLOSED, steps, traceback


def test_it_gives_the_findings_that_the_command_prints(alone):
    alone.write("logs/rank-0.log", traceback(PEER_CLOSED))
    folder = alone.write("logs/rank-1.log", traceback(OUT_OF_MEMORY)).parent
    (finding,) = probes.explain(folder)
    assert (finding.kind, finding.ranks, finding.affected_ranks) == (
        "gpu-out-of-memory",
        (1,),
        (0,),
    )
    assert isinstance(finding.fixes[0], probes.Fix)
    assert isinstance(finding.evidence[0], probes.Evidence)
    assert alone("explain --json", str(folder)).findings[0]["summary"] == finding.summary
    assert probes.explain(str(alone.write("ok.log", steps(3)))) == []


def test_secrets_are_masked(alone):
    log = alone.write("job.log", traceback("ValueError: refused with api_key=hunter2hunter2"))
    (finding,) = probes.explain(log)
    assert finding.exception == "ValueError" and "hunter2" not in repr(finding)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ([], "needs the path"),
        (["gone.log"], "gone.log: No such file"),
        (["model.pt"], "model.pt: it is not text"),
        (["empty"], "no file there is named like a log"),
        (["cut.gz"], "cut.gz could not be read to the end"),
    ],
)
def test_bad_input_raises_value_error(tmp_path, names, words):
    (tmp_path / "empty").mkdir()
    (tmp_path / "model.pt").write_bytes(bytes(range(256)))
    (tmp_path / "cut.gz").write_bytes(gzip.compress(steps(50).encode())[:-20])
    with pytest.raises(ValueError, match=words):
        probes.explain(*(tmp_path / name for name in names))


def test_the_names_load_only_when_they_are_used():
    script = """
import sys, ranktop.probes as probes
assert not [name for name in sys.modules if name.startswith(("ranktop.probes.", "msgspec"))]
assert all(getattr(probes, name).__name__ == name for name in probes.__all__)
assert "importlib.metadata" not in sys.modules and not hasattr(probes, "no_such_name")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
