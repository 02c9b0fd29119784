"""The architecture, held by tests: what each folder may import, and how large it may be."""

import ast
import sys
from collections import Counter
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

from tests.cluster.hosts import CHECKOUT

MOST_MODULES = 15
# What a folder may import of its own package, besides its own modules and the package's root.
# A module's row stands in for its folder's. A name that ends in / covers all that is below it.
MAY_IMPORT = {
    "probes": {
        ".": "_node/common",
        "__init__.py": "_diagnosis/rules",
        "_api.py": "_logs",
        "_bundle.py": "_node/",
        "_masking.py": "_node/common _secrets",
        "_secrets": "_node/common",
        "_devices.py": "_node/gpus/visibility.py",
        "_site_rules.py": "_diagnosis/rules",
        "_node": "_node/",
        "_node/common": "",
        "_node/hook": "",
        "_node/gpus": "_node/common",
        "_node/system": "_node/common _node/gpus",
        "_node/checkpoints": "_node/common",
        "_node/checkpoints/clients": "_node/common _node/checkpoints",
        "_node/inrank": "_node/common _node/checkpoints/ _node/inrank/",
        "_node/inrank/copies.py": "_node/common _node/gpus/visibility.py",
        "_node/inrank/device_use.py": "_node/common _node/gpus/visibility.py",
        "_node/inrank/recorder": "_node/common _node/inrank/wrapping.py",
        "_node/inrank/training": "_node/common _node/inrank/wrapping.py _node/inrank/recorder",
        "_node/inrank/timing": "_node/common _node/inrank/training",
        "_node/inrank/profiling": "_node/common _node/inrank/threads.py _node/inrank/wrapping.py "
        "_node/inrank/recorder _node/inrank/training _node/inrank/timing",
        "_node/inrank/waiting": "_node/common _node/inrank/threads.py",
        "_node/inrank/sharing": "_node/common _node/inrank/threads.py _node/inrank/calls.py",
        "_node/sharing": "_node/common _node/system",
        "_node/rdma": "_node/common _node/system",
        "_node/agent/sampler.py": "_node/",
        "_node/debugger": "_node/common _node/inrank/wrapping.py",
        "_node/agent": "_node/common _node/system _node/checkpoints/ _node/sharing _node/sync "
        "_node/agent/nccl",
        "_node/agent/nccl": "_node/common _node/system _node/agent/stopping.py",
        "_node/script": "_node/common _node/checkpoints _node/inrank _node/agent",
        "_node/checks": "_node/common _node/system",
        "_node/sync": "_node/common _node/system _node/checks",
        "_node/pth": "_node _node/common _node/inrank/",
        "_node/watch": "_node/common _node/system _node/pth/beat_file.py "
        "_node/inrank/timing/parts.py _node/inrank/profiling/tally.py",
        "_diagnosis": "_diagnosis/",
        "_diagnosis/rules": "",
        "_diagnosis/facts": "_diagnosis/rules _node/common",
        "_diagnosis/advice": "_diagnosis/rules _diagnosis/facts",
        "_diagnosis/failures": "_diagnosis/rules _diagnosis/facts _diagnosis/advice",
        "_diagnosis/stalls": "_diagnosis/rules _diagnosis/facts _diagnosis/mistakes "
        "_diagnosis/sharing _node/common",
        "_diagnosis/mistakes": "_diagnosis/rules _diagnosis/facts _diagnosis/failures _node/common",
        "_diagnosis/sharing": "_diagnosis/rules _diagnosis/facts _diagnosis/mistakes _node/common",
        "_diagnosis/gpus": "_diagnosis/rules _diagnosis/facts",
        "_diagnosis/slow": "_diagnosis/rules _diagnosis/facts _diagnosis/gpus",
        "_diagnosis/losses": "_diagnosis/rules _diagnosis/facts",
        "_diagnosis/network": "_diagnosis/rules _diagnosis/facts",
        "_diagnosis/profile": "_diagnosis/slow",
        "_diagnosis/checks": "_diagnosis/rules _diagnosis/failures _diagnosis/gpus",
        "_diagnosis/canary": "_diagnosis/rules _diagnosis/failures",
        "_logs": "_diagnosis/rules _diagnosis/facts _diagnosis/failures _diagnosis/losses "
        "_diagnosis/network",
    },
    "launchers": {
        ".": "",
        "__init__.py": "_spec _config",
        "_api.py": "_spec _backends _store _config _client",
        "_spec": "",
        "_backends": "_spec",
        "_transports": "_spec",
        "_store": "_spec _store/logs _store/history",
        "_store/history": "_store",
        "_store/logs": "_spec _store",
        "_store/batch": "_spec _store",
        "_progress": "_spec _store _store/logs",
        "_profiling": "_store",
        "_schedulers": "_spec _transports _store",
        "_sync": "_spec _transports _store",
        "_preflight": "_spec _backends _transports _store/ _schedulers _sync",
        "_retry": "_spec _transports _store _sync",
        "_config/pasted": "_spec",
        "_config": "_spec _backends _store _retry _config/pasted",
        "_client": "_spec _store/ _progress _retry",
        "_runs": "_spec _transports _store _schedulers _sync _preflight _retry _runs/requests",
        "_runs/attempt.py": "_spec _transports _store _schedulers _retry _progress _runs/",
        "_runs/supervisor.py": "_spec _transports _store/ _schedulers _preflight _retry _runs/",
        "_runs/ending.py": "_store _store/batch _retry",
        "_runs/script": "_spec _store/ _runs/node_session.py _runs/batch/script.py",
        "_runs/requests": "_spec _transports _store _profiling",
        "_runs/batch": "_spec _transports _store _store/batch _schedulers _slurm_jobs _retry _runs",
        "_slurm_jobs": "_spec _store _store/batch _progress _schedulers",
        "_watch": "_spec _transports _store _schedulers _slurm_jobs _preflight _profiling",
    },
    "tui": {
        ".": "_dialogs _screens",
        "__main__.py": "_cli",
        "_demo": "",
        "_render": "",
        "_render/external": "_render",
        "_render/profile": "_render",
        "_logs": "",
        "_widgets": "_render _logs",
        "_dialogs": "_render _widgets",
        "_screens": "_render _render/profile _logs _widgets _dialogs",
        "_picker": "_render/ _widgets _dialogs _cli/parser.py",
        "_cli": "_render _cli/via _cli/commands",
        "_cli/commands": "_render/ _cli/viewing/ _demo _picker _cli",
        "_cli/viewing": "_render/ _logs _cli",
        "_cli/viewing/profile.py": "_render/ _cli _cli/commands/watch.py",
        "_cli/checking": "_render _cli",
        "_cli/via": "_render _cli _cli/viewing/pull.py",
    },
}
PACKAGES = list(MAY_IMPORT)  # Each may import those before it.
CANARY = Path("probes/_node/canary.py")  # It is a rank, and no part of the agent.


def module_name(path):
    return ".".join(("ranktop", *path.with_suffix("").parts)).removesuffix(".__init__")


MODULES = {
    module_name(path.relative_to(CHECKOUT)): path.relative_to(CHECKOUT)
    for top in PACKAGES
    for path in sorted((CHECKOUT / top).rglob("*.py"))
}


@cache
def imported_by(path):
    """Every module that the file names, also inside functions and for type checking."""
    package, names = ".".join(("ranktop", *path.parent.parts)), set()
    for node in ast.walk(ast.parse((CHECKOUT / path).read_text())):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            members = (f"{base}.{alias.name}" for alias in node.names)
            names.update(name if name in MODULES else base for name in members)
    return names


def ours_imported_by(path):
    return {MODULES[name] for name in imported_by(path) if name in MODULES}


def files_in(folder):
    files = [path for path in MODULES.values() if path.is_relative_to(folder)]
    assert files
    return files


def is_allowed(path, imported):
    package, other = path.parts[0], imported.parts[0]
    if other != package:
        return PACKAGES.index(other) < PACKAGES.index(package)
    path, imported, rows = (
        path.relative_to(package),
        imported.relative_to(package),
        MAY_IMPORT[package],
    )
    allowed = [str(path.parent), ".", *rows.get(str(path), rows[str(path.parent)]).split()]
    return any(
        imported.is_relative_to(name)
        if name.endswith("/")
        else Path(name) in (imported, imported.parent)
        for name in allowed
    )


@pytest.mark.parametrize("package", PACKAGES)
def test_folders_import_only_what_the_table_allows(package):
    pairs = ((path, other) for path in files_in(package) for other in ours_imported_by(path))
    assert not [f"{path} imports {other}" for path, other in pairs if not is_allowed(path, other)]


def test_the_table_refuses_an_import_from_a_higher_layer():
    assert not is_allowed(Path("launchers/_spec/job.py"), Path("launchers/_store/folder.py"))
    assert not is_allowed(Path("launchers/_config/loading.py"), Path("tui/_app.py"))
    assert not is_allowed(Path("tui/_picker/app.py"), Path("tui/_cli/main.py"))


def test_there_is_no_import_cycle():
    graph = {path: ours_imported_by(path) - {path} for path in MODULES.values()}
    TopologicalSorter(graph).prepare()  # Its error names the cycle.


def test_no_folder_has_too_many_modules():
    sizes = Counter(str(path.parent) for path in MODULES.values() if path.stem != "__init__")
    assert not {folder: size for folder, size in sizes.items() if size > MOST_MODULES}


def test_only_the_screen_uses_textual_and_only_ranks_use_torch():
    for path in MODULES.values():
        libraries = {name.split(".")[0] for name in imported_by(path)}
        may_draw = path.parts[0] == "tui" and path.parts[1] not in ("_render", "_cli")
        assert may_draw or not libraries & {"textual", "rich"}, path
        assert "torch" not in libraries or path.parent.name == "_demo" or path == CANARY, path


def test_node_code_stands_alone():
    allowed = {*sys.stdlib_module_names, "pynvml", "psutil", "torch"}
    for path in files_in("probes/_node"):
        for name in imported_by(path):
            assert name.split(".")[0] in allowed or name.startswith("ranktop.probes._node"), path


def test_the_diagnosis_has_no_io_and_no_clock():
    forbidden = {"os", "time", "datetime", "asyncio", "socket", "pathlib", "subprocess", "io"}
    for path in files_in("probes/_diagnosis"):
        assert not {name.split(".")[0] for name in imported_by(path)} & forbidden, path


def test_the_architecture_page_describes_every_folder():
    page = (CHECKOUT / "docs/architecture.md").read_text()
    assert not {str(path.parent) for path in MODULES.values() if f"`{path.parent}/`" not in page}
