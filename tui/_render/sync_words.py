"""What is said of the code that a launch sends, and of the folder in which it runs."""

from __future__ import annotations

from ...launchers._store.state import Record
from ...probes._text import count, name_some, visible

_SIDE_EFFECTS = {
    "removed": "removed {}",
    "kept": "left {} as changed there",
    "moved_aside": "moved its own {} to .ranktop-sync.replaced",
}


def side_effects(sync: Record) -> str:
    said = (words.format(name_some(sync[k])) for k, words in _SIDE_EFFECTS.items() if k in sync)
    return "".join(f"; {part}" for part in said)


def own_folders(record: Record) -> str:
    hosts: dict[str, list[str]] = {}
    for host, folder in record["folders"].items():
        hosts.setdefault(folder, []).append(host)
    return "; ".join(f"{folder} on {name_some(sorted(names))}" for folder, names in hosts.items())


def code(record: Record) -> str | None:
    if "skipped" in record:
        names = name_some(record["skipped"])
        return f"not sent, because ignored: {names}. --sync-include sends an ignored file"
    if "differs" in record:
        hosts, names = name_some(record["differs_on"]), name_some(record["differs"])
        return f"the code on {hosts} differs from that here ({names}), so no commit is recorded"
    if "folders" not in record:
        return None
    other = name_some(record["beside"]) or "another run"
    said = (
        f"the job's folder was in use by {other}, so this run has its own. "
        f"Its output goes to {own_folders(record)}"
    )
    left_out, links = name_some(record["left_out"]), name_some(record["links"])
    said += f". It doesn't see what other runs wrote: {left_out}" * bool(left_out)
    return said + f". Both runs share the folders that these symlinks lead to: {links}" * bool(
        links
    )


def print_preview(record: Record) -> None:
    print(*map(visible, _preview_lines(record)), "", sep="\n")


def _preview_lines(record: Record) -> list[str]:
    host = record["host"]
    if record.get("shared"):
        return [f"{host} shares this folder, so nothing is sent"]
    lines = [f"{host}: {count(len(record['send']), 'file')} to send to {record['folder']}"]
    if record.get("beside"):
        lines[0] += f", a folder of its own, because {name_some(record['beside'])} is live"
    if record.get("unknown"):
        lines[0] += f", less those that it has ({record['unknown']})"
    for key, label in (
        ("send", "send"),
        ("remove", "remove"),
        ("kept", "leave as changed there"),
        ("conflicts", "in the way"),
        ("skipped", "ignored"),
    ):
        lines += (f"  {label}: {path}" for path in record.get(key, ()))
    return lines
