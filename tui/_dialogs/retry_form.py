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

from ...launchers._config.settings import Options, read_options, split_words
from ...launchers._errors import UserError
from ...launchers._launcher_names import LAUNCHERS
from ...launchers._spec.job import Job
from .._widgets.marks import MUTED, text
from .._widgets.text_field import TextField
from .dialog import Body, Dialog

_HINT = "Variables: NAME=VALUE, HOST:NAME=VALUE for one host, -NAME to unset."
_FIELDS = {  # By the option that each sets: its label, and the hint that it shows while empty.
    "env": ("Variables", "such as NCCL_DEBUG=INFO"),
    "launcher": ("Launcher", ""),
    "nproc_per_node": ("Ranks a node", "one for each slot or GPU"),
    "hosts": ("Nodes", "as Slurm grants them"),
    "command": ("Add arguments", "such as --resume"),
}


class RetryForm(Dialog[Options]):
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

    def __init__(self, job: Job, options: Options, check: Callable[[Options], object]) -> None:
        """`check` raises UserError for options that can't be launched."""
        super().__init__("Edit the retry")
        self._check = check
        self._unchanged = {
            "launcher": job.launcher,
            "nproc_per_node": str(job.nproc_per_node or ""),
            "hosts": ",".join(host.name for host in job.hosts),
        }
        shown = self._unchanged | options
        for key in ("env", "command"):
            shown[key] = shlex.join(options.get(key, ()))
        shown["hosts"] = ",".join(options.get("hosts", ())) or shown["hosts"]
        self._fields = {key: TextField(str(shown[key]), hint) for key, (_, hint) in _FIELDS.items()}
        self._fields["launcher"].suggester = SuggestFromList(LAUNCHERS)

    def compose(self) -> ComposeResult:
        with Body(can_focus=False) as body:
            body.border_title = text(self._heading, "bold")
            for key, field in self._fields.items():
                yield Horizontal(Label(_FIELDS[key][0]), field)
            yield Static(text(_HINT, MUTED), id="problem")
        yield Footer(compact=True)

    def redraw(self) -> None:
        """Its fields draw themselves."""

    def on_input_submitted(self) -> None:
        try:
            self._check(options := self._options())
        except UserError as error:
            self.query_one("#problem", Static).update(text(f"✗ {error}", "$text-error"))
        else:
            self.dismiss(options)

    def _options(self) -> Options:
        """Only what differs from the last attempt."""
        typed = {key: field.text.strip() for key, field in self._fields.items()}
        changed: Options = {k: text for k, text in typed.items() if text != self._unchanged.get(k)}
        changed["env"] = split_words("Variables", typed["env"])
        given = {key: value for key, value in changed.items() if value or key == "hosts"}
        return read_options(given, "The retry's", ("command",))
