"""Edits a retry: its variables, launcher, ranks, nodes and arguments."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.suggester import SuggestFromList
from textual.widgets import Footer, Label, Static

from ...launchers._backends import BACKENDS
from ...launchers._config.variables import parse_variables, write_variables
from ...launchers._errors import UserError
from ...launchers._retry.edits import Edits
from ...launchers._spec.hosts import parse_hosts
from ...launchers._spec.job import Job
from .._widgets.marks import MUTED, text
from .._widgets.text_field import TextField
from .dialog import Body, Dialog

_HINT = "Variables: NAME=VALUE, HOST:NAME=VALUE for one host, -NAME to unset."
_MOST_RANKS = 1024


class _Field(TextField):
    # Not a priority binding of the form's, which would overtake the letters typed just before it.
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "submit", "accept")]


class RetryForm(Dialog[Edits]):
    DEFAULT_CSS = """
    RetryForm Horizontal { height: 1; }
    RetryForm Label { width: 15; }
    RetryForm Input { width: 1fr; }
    RetryForm #problem { margin-top: 1; }
    """
    AUTO_FOCUS = "Input"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("tab", "app.focus_next", "next field"),
        Binding("escape", "dismiss", "cancel"),
    ]

    def __init__(self, job: Job, edits: Edits, check: Callable[[Edits], object]) -> None:
        """`check` raises UserError for edits that can't be launched."""
        super().__init__("Edit the retry")
        self._job = job
        self._check = check
        hosts = ",".join(host.name for host in edits.hosts or job.hosts)
        ranks = edits.nproc_per_node or job.nproc_per_node or ""
        self._fields = {
            "Variables": _Field(write_variables(edits.env), "such as NCCL_DEBUG=INFO"),
            "Launcher": _Field(edits.launcher or job.launcher),
            "Ranks a node": _Field(str(ranks), "one for each slot or GPU"),
            "Nodes": _Field(hosts, "as Slurm grants them"),
            "Add arguments": _Field(shlex.join(edits.arguments), "such as --resume"),
        }
        self._fields["Launcher"].suggester = SuggestFromList(BACKENDS)

    def compose(self) -> ComposeResult:
        with Body(can_focus=False) as body:
            body.border_title = text(self._heading, "bold")
            for label, field in self._fields.items():
                yield Horizontal(Label(label), field)
            yield Static(text(_HINT, MUTED), id="problem")
        yield Footer(compact=True)

    def redraw(self) -> None:
        """Its fields draw themselves."""

    def on_input_submitted(self) -> None:
        try:
            edits = self._edits()
            self._check(edits)
        except UserError as error:
            self.query_one("#problem", Static).update(text(f"✗ {error}", "$text-error"))
        else:
            self.dismiss(edits)

    def _edits(self) -> Edits:
        job = self._job
        variables, launcher, ranks, nodes, arguments = (
            field.text.strip() for field in self._fields.values()
        )
        if ranks and not (ranks.isdecimal() and 1 <= int(ranks) <= _MOST_RANKS):
            raise UserError(f"{ranks!r} is not a number of ranks from 1 to {_MOST_RANKS}")
        is_same = nodes == ",".join(host.name for host in job.hosts)
        return Edits(
            env=parse_variables(_words(variables)),
            launcher=launcher if launcher not in ("", job.launcher) else None,
            nproc_per_node=int(ranks) if ranks and int(ranks) != job.nproc_per_node else None,
            hosts=None if is_same else parse_hosts(nodes),
            arguments=tuple(_words(arguments)),
        )


def _words(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError as error:
        raise UserError(f"{line}: {str(error).lower()}") from None
