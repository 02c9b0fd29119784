"""Installs the rules that docs/explain.md shows, as pip would."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[3] / "docs/explain.md").read_text()
SECTION = PAGE.partition("## Your site's own rules")[2]
BLOCKS = dict(re.findall(r"```(\w*)\n(.*?)```", SECTION, re.DOTALL))
OFFLINE = "acmefs: volume scratch2 is offline"


def install(user, code=BLOCKS["python"]):
    group, entries = re.fullmatch(r'.*"(.+)"\]\n(.*\n)', BLOCKS["toml"]).groups()
    folder = user.project.parent / "site-packages"
    info = folder / "acme_rules-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-rules\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n" + entries.replace('"', ""))
    (folder / "acme_rules.py").write_text(code)
    user.env["PYTHONPATH"] = str(folder)
    return info
