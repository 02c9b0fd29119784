"""A site's own rules, from an installed distribution."""

import pytest

from tests.probes.logs.lines import OUT_OF_MEMORY, PEER_CLOSED, steps, traceback
from tests.probes.logs.site_rules import BLOCKS, OFFLINE, install


def test_explain_says_what_the_page_shows(alone):
    alone.write("job.log", steps(2) + traceback(PEER_CLOSED, 0) + f"[rank1]: OSError: {OFFLINE}\n")
    alone.write("ok.log", traceback("ConnectionError: no metrics agent on this node"))
    assert alone("explain --json job.log").findings[0]["kind"] != "scratch-offline"
    assert alone("explain ok.log").status == 1
    install(alone)
    result = alone("explain job.log")
    assert (result.status, result.err) == (1, "")
    assert result.out.startswith(f"✗ {BLOCKS['']}") and "export ACME_DATA=/mirror" in result.out
    assert alone("explain ok.log").status == 0


@pytest.mark.parametrize("failure", ["raise OSError(TEXT)", "print(TEXT); raise SystemExit(3)"])
def test_a_live_run_finds_the_cause_and_its_fix_works(alone, failure):
    install(alone, BLOCKS["python"] + "RULES.append(None)\n")
    alone.write(
        "job.py", f"import os\nTEXT = {OFFLINE!r}\nif 'ACME_DATA' not in os.environ: {failure}"
    )
    cause = alone("run -n 1 --json --no-check job.py").end["cause"]
    assert (cause["kind"], cause["ranks"]) == ("scratch-offline", [0])
    (log,) = alone.home.glob("runs/*/supervisor.log")
    assert "skipped rule 3 of acme_rules:RULES" in log.read_text()
    assert alone("retry --json --fix use-mirror").status == 0


BROKEN = {
    "replace(GOOD, example='something else')": "doesn't match its own example",
    "replace(GOOD, messages='volume is offline')": "Expected `array`",
    "replace(GOOD, messages=['{}'])": "6 plain characters",
    "replace(GOOD, messages=['acmefs: volume {rank} is'])": "has a field that is not",
    "replace(GOOD, messages=['acmefs: {host} {host} is'])": "redefinition",
    "replace(GOOD, fixes=['restart it'])": "$.fixes[0]",
    "replace(GOOD, summary='')": "has no summary",
    "replace(GOOD, kind='\\x1b[2J')": "small letters",
    "replace(GOOD, name='gpu-memory')": "another rule is named gpu-memory",
    "'a string'": "not a ranktop.probes.Rule",
}


def test_each_broken_rule_is_skipped_with_a_warning_and_the_good_one_stays(alone):
    more = f"from dataclasses import replace\nGOOD = RULES[0]\nRULES[:0] = [{', '.join(BROKEN)}]\n"
    install(alone, BLOCKS["python"] + more)
    result = alone("explain --json", str(alone.write("job.log", f"OSError: {OFFLINE}\n")))
    assert result.findings[0]["id"] == "log-scratch-offline"
    for warning, words in zip(result.err.splitlines(), BROKEN.values(), strict=True):
        assert warning.startswith("ranktop: skipped rule") and words in warning


@pytest.mark.parametrize(
    "code", ["import no_such_module", "raise SystemExit(0)", "RULES = 3", None]
)
def test_a_broken_package_leaves_our_own_rules_working(alone, code):
    info = install(alone, code or "")
    if code is None:
        (info / "entry_points.txt").write_text("[ranktop.rules]\nno equals sign\n")
    result = alone("explain --json", str(alone.write("job.log", OUT_OF_MEMORY)))
    assert (result.status, result.findings[0]["kind"]) == (1, "gpu-out-of-memory")
    assert result.err.startswith("ranktop: skipped") and "Traceback" not in result.err
