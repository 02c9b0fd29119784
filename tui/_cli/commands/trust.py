"""`ranktop trust`."""

from __future__ import annotations

from argparse import Namespace

from ....launchers._config.settings import FILE_NAME
from ....launchers._config.trust import agree, described, project_file, tables_in
from ....launchers._errors import UserError
from ....probes._text import visible


def trust(_options: Namespace) -> int:
    path = project_file()
    if path is None:
        raise UserError(f"there is no project's {FILE_NAME} in this folder or above it")
    agree(tables := tables_in(path))
    print("\n".join([visible(f"Agreed to {path}, until it changes."), *described(tables)]))
    return 0
