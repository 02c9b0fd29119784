from ranktop.probes._findings import Evidence, Finding, Fix, manual_fix
from ranktop.tui._render.finding import as_text, headline, sections

SETTING = Fix(
    "set-interface",
    "Use the interface that works",
    "fix",
    "none",
    True,
    env={"*": {"A": "x y"}, "n1": {"B": "eth0"}, "n2": {"B": "eth1", "C": None}},
)
FINDING = Finding(
    id="f",
    kind="wrong-interface",
    confidence="likely",
    summary="It failed\x1bc",
    affected_ranks=(0, 2, 3),
    evidence=(
        Evidence("log", 1, "n1", "one line that is longer than the terminal is wide"),
        Evidence("stack", 1, "n1", "t.py:5\nt.py:9"),
        Evidence("log", None, "n2", "saved", "a.err", 7),
    ),
    fixes=(SETTING, manual_fix("ask", "Ask the admin", "Show them the lines above, and wait.")),
)


def test_our_sentences_wrap_and_quoted_lines_do_not():
    assert as_text(sections(FINDING, FINDING.fixes, with_files=True), width=48) == [
        "  Affected: ranks 0, 2, 3",
        "  Evidence: rank 1: one line that is longer than the terminal is wide",
        "            rank 1, stack:",
        "              t.py:5",
        "              t.py:9",
        "            a.err:7, n2:",
        "              saved",
        "  Fix:      Use the interface that works [fix]",
        "            export A='x y'",
        "            export B=eth0  # on n1",
        "            export B=eth1  # on n2",
        "            unset C  # on n2",
        "            cost: none",
        "  Or:       Ask the admin. Show them the lines",
        "            above, and wait.",
    ]


def test_the_headline_ends_in_the_kind_and_holds_no_control_code():
    assert headline(FINDING).endswith(" [wrong-interface, likely]")
    assert "\x1b" not in headline(FINDING)
