"""The picker's fields: what to run, and how."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from msgspec.structs import asdict
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.suggester import SuggestFromList
from textual.widgets import Label, Select

from ...launchers._launcher_names import LAUNCHERS
from .._widgets.marks import text
from .._widgets.text_field import TextField
from .choices import Form

_EXAMPLES = {
    "command": "such as train.py --lr 3e-4, or a torchrun line",
    "ranks": "(one for each GPU)",
    "variables": "such as NCCL_DEBUG=INFO; a NAME alone passes yours on",
    "setup": "to run first, such as: conda activate train",
    "options": "others of ranktop run, such as --sync",
}


_PROCEED = Binding("enter", "screen.proceed", "plan and checks", key_display="enter")


class Field(TextField):
    BINDINGS: ClassVar[list[BindingType]] = [_PROCEED]


class Choice(Select[str]):
    """Enter is left to lead on, as it does from every other field."""

    BINDINGS: ClassVar[list[BindingType]] = [
        _PROCEED,
        Binding("space", "show_overlay", "choose"),
        Binding("down", "app.focus_next", show=False),
        Binding("up", "app.focus_previous", show=False),
    ]


class JobForm(Vertical):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("tab,down", "app.focus_next", "next field"),
        Binding("up", "app.focus_previous", show=False),
    ]

    def __init__(self, form: Form) -> None:
        super().__init__()
        given = asdict(form)
        self._inputs = {
            name: Field(given[name], example, is_script=name == "setup", id=name)
            for name, example in _EXAMPLES.items()
        }
        self._job = form.job
        launcher = form.launcher if form.launcher in LAUNCHERS else ""
        self._launcher = _choice("launcher", "default", LAUNCHERS, launcher)
        self._jobs = _choice("job", "none", [form.job] * bool(form.job), form.job)
        self._jobs_row = Horizontal(Label("Saved job"), self._jobs)
        self._jobs_row.display = False

    def compose(self) -> ComposeResult:
        inputs = self._inputs
        yield Horizontal(Label("Command"), inputs["command"])
        yield Horizontal(Label("Launcher"), self._launcher, Label("Ranks a node"), inputs["ranks"])
        for name in ("variables", "setup", "options"):
            yield Horizontal(Label(name.title()), inputs[name])
        yield self._jobs_row

    def offer(self, scripts: Sequence[str], jobs: Sequence[str]) -> None:
        self._inputs["command"].suggester = SuggestFromList(scripts)
        self._jobs.set_options([("none", ""), *((text(job), job) for job in jobs)])
        self._jobs.value = self._job if self._job in jobs else ""
        self._jobs_row.display = bool(jobs)

    @property
    def form(self) -> Form:
        typed = {name: field.text for name, field in self._inputs.items()}
        job, launcher = (choice.selection or "" for choice in (self._jobs, self._launcher))
        return Form(job=job, launcher=launcher, **typed)

    def add_variables(self, assignments: str) -> None:
        field = self._inputs["variables"]
        field.value = f"{field.value} {assignments}".strip()


def _choice(name: str, blank: str, values: Sequence[str], value: str) -> Choice:
    options = [(text(blank), ""), *((text(each), each) for each in values)]
    return Choice(options, value=value, allow_blank=False, compact=True, id=name)
