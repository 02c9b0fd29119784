"""The table of kinds has exactly the kinds that the source raises."""

import ast
from pathlib import Path

from ranktop.probes._diagnosis.rules import RULES
from ranktop.probes._findings import Finding
from ranktop.probes._kinds import KINDS, kind_of

ROOT = Path(__file__).parents[2]


def source_trees():
    return {
        path.relative_to(ROOT).as_posix(): list(ast.walk(ast.parse(path.read_text())))
        for top in ("launchers", "probes", "tui")
        for path in (ROOT / top).rglob("*.py")
        if "_node" not in path.parts
    }


def kind_positions(trees):
    """For each callable that takes a finding's kind: the index of that argument."""
    positions = {"Finding": None, "replace": None}
    for path, nodes in trees.items():
        for node in nodes if path.startswith(("probes/_diagnosis", "launchers/_errors")) else ():
            if isinstance(node, ast.FunctionDef) and node.name != "__init__":
                names = [arg.arg for arg in node.args.args if arg.arg != "self"]
            elif isinstance(node, ast.ClassDef):
                inits = [each for each in node.body if getattr(each, "name", "") == "__init__"]
                names = [arg.arg for init in inits for arg in init.args.args[1:]]
                names += [each.target.id for each in node.body if isinstance(each, ast.AnnAssign)]
            else:
                continue
            if "kind" in names:
                positions[node.name] = names.index("kind")
    return positions


def strings_of(node, nodes):
    """The strings that an expression can be, following the variables of its module."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return {node.value}
    if isinstance(node, ast.IfExp):
        return strings_of(node.body, nodes) | strings_of(node.orelse, nodes)
    if isinstance(node, ast.Subscript):
        return strings_of(node.value, nodes)
    if isinstance(node, ast.Dict):
        return {string for value in node.values for string in strings_of(value, nodes)}
    if not isinstance(node, ast.Name):
        return set()
    assigned = [
        each
        for each in nodes
        if isinstance(each, ast.Assign) and getattr(each.targets[0], "id", None) == node.id
    ]
    rest = [each for each in nodes if each not in assigned]
    return {string for each in assigned for string in strings_of(each.value, rest)}


def raised_kinds():
    trees = source_trees()
    positions, kinds = kind_positions(trees), {rule.kind for rule in RULES}
    for nodes in trees.values():
        for call in (node for node in nodes if isinstance(node, ast.Call)):
            name = getattr(call.func, "id", None) or getattr(call.func, "attr", None)
            if name in positions:
                given = [keyword.value for keyword in call.keywords if keyword.arg == "kind"]
                given += [] if positions[name] is None else call.args[positions[name] :][:1]
                kinds.update(*(strings_of(node, nodes) for node in given))
    return kinds


def test_the_source_raises_every_kind_in_the_table_and_no_other():
    assert raised_kinds() == KINDS.keys()


def test_an_unknown_kind_triggers_nothing():
    kind = kind_of("from-a-later-version")
    assert kind.name == "from-a-later-version"
    assert not (kind.transient or kind.blames_host or kind.is_hang or kind.urgent)


def test_only_a_hang_that_was_seen_counts_as_one():
    def is_hang(kind, detector):
        return Finding(id="any", kind=kind, summary="", detector=detector).is_hang

    assert is_hang("rank-stalled", "stalls")
    assert not is_hang("rank-stalled", "log")
    assert not is_hang("straggler", "stalls")
