"""What a supervisor owes as a process: its code is in memory, and its failures are logged."""

import ast
import json
import re
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

from ranktop.launchers._store.folder import VERSION
from tests.cluster.hosts import CHECKOUT


def python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def imports_in_functions(path, package):
    for function in ast.walk(ast.parse(Path(path).read_text())):
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            for node in ast.walk(function):
                if isinstance(node, ast.Import):
                    yield from (alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    base = resolve_name("." * node.level + (node.module or ""), package)
                    yield base
                    folder = CHECKOUT.joinpath(*base.split(".")[1:])
                    modules = (a.name for a in node.names if (folder / f"{a.name}.py").exists())
                    yield from (f"{base}.{name}" for name in modules)


def test_no_function_of_the_supervisor_has_anything_left_to_import():
    result = python(
        "import json, sys\n"
        "from ranktop.launchers._runs import preload, supervisor\n"
        "preload.load_everything()\n"
        "loaded = {n: vars(m).get('__file__') for n, m in sys.modules.copy().items() if m}\n"
        "print(json.dumps(loaded))"
    )
    loaded = json.loads(result.stdout or "null")
    assert loaded, result.stderr
    # The node's functions run there, and the public API's in the caller's process.
    ours = [n for n in loaded if re.match(r"ranktop\.\w+\.(?!_node)", n)]
    late = {
        (name, imported)
        for name in ours
        for imported in imports_in_functions(loaded[name], name.rpartition(".")[0])
        if imported not in loaded and imported.split(".")[0] not in sys.stdlib_module_names
    }
    assert "ranktop.launchers._runs.canary" in ours
    assert not late


def test_a_task_or_thread_that_dies_is_logged_at_once():
    result = python(
        "import asyncio, os, threading\n"
        "from ranktop.launchers._background import background\n"
        "from ranktop.launchers._runs.supervisor import log_failures\n"
        "async def fail(): raise KeyError('of the task')\n"
        "async def main():\n"
        "    task = background(fail())\n"
        "    thread = threading.Thread(target=int, args=['of the thread'])\n"
        "    thread.start(), thread.join()\n"
        "    await asyncio.wait([task])\n"
        "    os._exit(0)\n"  # As by a kill, so that no destructor reports it.
        "log_failures(), asyncio.run(main())"
    )
    assert len(re.findall(r"^\d{4}-.* ERROR ", result.stderr, re.MULTILINE)) == 2
    assert "KeyError: 'of the task'" in result.stderr and "'of the thread'" in result.stderr


def test_requests_carry_the_version_of_the_package():
    assert f'\nversion = "{VERSION}"\n' in (CHECKOUT / "pyproject.toml").read_text()
