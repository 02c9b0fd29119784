"""What the shell is offered."""

import pytest


@pytest.mark.parametrize(
    ("line", "expected"),
    [("ranktop run -H ", {"box", "far"}), ("ranktop run -F other -H ", {"elsewhere"})],
)
def test_hosts_come_from_the_ssh_config_and_its_includes(alone, line, expected):
    alone.write("../.ssh/config", "Host box *.lab\nInclude more/*\n")
    alone.write("../.ssh/more/one", "Host far\n")
    alone.write("other", "Host elsewhere\n")
    offered = alone.project / "offered"
    alone.env |= {"_ARGCOMPLETE": "1", "COMP_LINE": line, "COMP_POINT": str(len(line))}
    alone.env["_ARGCOMPLETE_STDOUT_FILENAME"] = str(offered)
    alone("")
    assert set(offered.read_text().split()) == expected
