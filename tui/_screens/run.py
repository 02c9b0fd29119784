"""The run screen. It reads the run folder five times a second, and never waits for a node."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable
from itertools import islice
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content

from ...launchers._client import control
from ...launchers._errors import ContactLost
from ...launchers._progress.attempts import Curve, Training
from ...launchers._store import records, requests
from ...launchers._store.folder import AttemptFolder, Request, RunFolder
from ...launchers._store.state import AttemptState
from ...probes._findings import Finding
from .._dialogs.dialog import errors_shown
from .._render import words
from .._render.bell import Bell
from .._widgets import summaries
from .._widgets.footer import Footer
from .._widgets.marks import text
from .._widgets.plots import training_line
from .page import Page
from .panes import PanesScreen

# The dialogs and pages are imported when they are opened: they would delay the first paint.

_REFRESH = 0.2
# A poll works in steps of a few milliseconds, so that a key never waits for all of it.
_RECORDS_AT_ONCE = 200
_PAUSE = 0.002
_FRAME = 0.02


def key(keys: str, action: str, label: str = "", shown_as: str = "", help: str = "") -> Binding:
    """The footer shows it if it has a label, and the help screen if it has help."""
    display = shown_as or None
    return Binding(keys, action, label, show=bool(label), key_display=display, tooltip=help)


def _is_live(state: AttemptState) -> bool:
    return not state.end or requests.canary_is_busy(state)


def _is_paused(findings: Iterable[Finding]) -> bool:
    return any(finding.kind == "at-breakpoint" for finding in findings)


class RunScreen(PanesScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("tab", "select(1)", help="next pane; shift+tab goes back"),
        key("shift+tab", "select(-1)"),
        key("z,enter", "zoom", "", "z", "zoom the pane, and back; so do enter and esc"),
        key("escape", "back"),
        key("k,up", "move(-1)", "", "k j ↑ ↓", "scroll; going up stops following"),
        key("j,down", "move(1)"),
        key("pageup", "page(-1)", "", "pgup pgdn", "scroll by a page"),
        key("pagedown", "page(1)"),
        key("g,home", "top", "", "g", "go to the top"),
        key("G,end", "follow", "", "G", "go to the end, and follow"),
        key("w", "wrap", help="wrap long lines, or cut them and scroll with ← →"),
        key("left", "sideways(-1)"),
        key("right", "sideways(1)"),
        key("space", "pause", help="pause or resume the view; the job keeps running"),
        key("slash", "search", "search", "/", "search all ranks' whole logs"),
        key("n", "next_match(True)", "", "n N", "next match; previous"),
        key("N", "next_match(False)"),
        key("e", "next_error(True)", "", "e E", "next error; previous"),
        key("E", "next_error(False)"),
        key("y", "copy", help="copy the line that was found, or the pane's lines"),
        key("P", "pin", help="pin the rank to the first page"),
        key("m", "merged", "merged", help="all ranks' lines in one log, with a filter"),
        key("h", "heat_map", "map", help="heat map of all ranks"),
        key("d", "details", "details", help="GPU history, loss, placement, variables, commands"),
        key("l", "launchers", help="the launcher's own output, and back"),
        key("f", "findings", "findings", help="findings, with their evidence"),
        key("p", "stacks", help="all ranks' stacks, grouped"),
        key("s", "profile", help="why the job is slow: profile all ranks for 10 s"),
        key("b", "debug", help="the pdb prompt of a rank that is at a breakpoint"),
        key("left_square_bracket", "attempt(-1)", "", "[", "the attempt before this one"),
        key("right_square_bracket", "attempt(1)", "", "]", "the attempt after this one"),
        key("a", "attempts", help="the attempts side by side: what changed, how far each got"),
        key("c", "canary", help="run a real all_reduce, and look for a fix"),
        key("R", "ras", help="NCCL's RAS report, after asking: a query can crash the job"),
        key("r", "retry", "retry", help="retry, after showing what changes"),
        key("x", "stop", "stop", help="stop the job, after asking"),
        key("t", "app.toggle_dark", help="light or dark; ctrl+p lists all commands and themes"),
        key("question_mark", "help", "help", "?", "this page"),
        key("q", "app.quit", "detach", help="detach: the job keeps running"),
    ]

    def __init__(self, run: RunFolder) -> None:
        super().__init__()
        self._run = run
        self._watchdog = control.Watchdog(run)
        self._states = [AttemptState.load(attempt) for attempt in run.attempts()]
        self._bell = Bell()
        self._shown = len(self._states) - 1
        self._trainings: dict[AttemptState, Training] = {}
        self._curve = Curve()
        self._possible: object = None
        self._mapped: object = None
        self._title = summaries.Strip(id="title")
        self._findings = summaries.Strip(id="findings")
        self._rank_map = summaries.Strip(id="nodes")
        self._progress = summaries.Strip(id="progress")

    def compose(self) -> ComposeResult:
        yield from (self._title, self._findings, self._rank_map, self._progress, self._grid)
        yield Footer()

    def on_mount(self) -> None:
        self.call_after_refresh(self.run_worker, self._keep_polling, group="poll")

    async def _keep_polling(self) -> None:
        while True:
            began = time.monotonic()
            await self._poll()
            await self._redraw()
            await asyncio.sleep(max(_PAUSE, began + _REFRESH - time.monotonic()))

    @property
    def _state(self) -> AttemptState:
        return self._states[self._shown]

    def has_run_ended(self) -> bool:
        last = self._states[-1]
        return (
            not _is_live(last) and not AttemptFolder(self._run, len(self._states) + 1).path.exists()
        )

    async def _poll(self) -> None:
        following = AttemptFolder(self._run, len(self._states) + 1)
        if following.path.is_dir():
            self._states.append(AttemptState(following))
            self._shown, self._launchers, self._paused_sizes = len(self._states) - 1, False, None
        # The last is always read, because a canary adds to an attempt that has ended.
        live = [*filter(_is_live, self._states[:-1]), self._states[-1]]
        for state in live:
            while self._read_some(state):
                await asyncio.sleep(_PAUSE)
        try:
            if any(map(_is_live, live)):
                self._watchdog.check()
        except ContactLost as error:
            self.app.exit(error)

    def _read_some(self, state: AttemptState) -> bool:
        """True if there may be more."""
        batch = list(islice(state.read_new(), _RECORDS_AT_ONCE))
        for record in batch:
            if isinstance(record, records.Output):
                self._lines_while_paused += record.lines
            elif self._bell.rings_for(record):
                self.app.bell()
        return len(batch) == _RECORDS_AT_ONCE

    async def _redraw(self) -> None:
        self._read_training()
        await asyncio.sleep(_PAUSE)
        if not isinstance(self.app.screen, Page):  # A dialog leaves this screen in view.
            self._draw()
            await asyncio.sleep(_PAUSE)
            for _ in self._grid.catching_up():
                await asyncio.sleep(_FRAME)

    def _draw(self) -> None:
        state, (width, height) = self._state, self.size
        if not width:
            return
        found, states = state.findings(), words.rank_states(state)
        room, most = width - 2, max(2, height // 12)
        with self.app.batch_update():
            self._draw_panes(states)
            self._title.show(self._heading(width))
            self._findings.show(summaries.findings(state, room, most))
            self._findings.set_classes(f"-{found[0].severity}" if found else "")
            in_view = self._ranks_in_view()
            mapped = (states, in_view, self.size, state.plan or state.seq)
            if mapped != self._mapped:
                self._mapped = mapped
                self._rank_map.show(summaries.ranks_by_node(state, states, in_view, room, most))
            notes, line = self._notes(), training_line(self._curve, room)
            self._progress.show(text("; ".join(notes), "bold $text-warning") if notes else line)
        phase = self._states[-1].phase
        possible = (self._shown, len(self._states), phase, bool(found), _is_paused(found))
        if possible != self._possible:
            self._possible = possible
            self.refresh_bindings()

    def _heading(self, width: int) -> Content:
        return summaries.title(self._state, len(self._states), time.time(), width)

    def _read_training(self) -> None:
        states, known = self._plotted(), self._trainings
        known |= {state: Training(state) for state in states if state not in known}
        self._curve.follow([known[state] for state in states])

    def _plotted(self) -> list[AttemptState]:
        return self._states[: self._shown + 1]

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        last = self._states[-1]
        if action == "attempt":
            return self._shown + (1 if parameters == (1,) else -1) in range(len(self._states))
        if action == "stop":
            return last.phase in ("queued", "starting", "running", "stopping")
        if action == "canary":
            has_cause = last.findings() or last.canary or last.phase == "failed"
            return self._state is last and bool(has_cause)
        if action == "retry":
            return last.phase not in ("queued", "starting") or bool(last.folder.wait_left())
        if action == "ras":
            return self._state.phase == "running" or bool(
                requests.last_ras_report(self._state.folder)
            )
        if action == "debug":
            return not self._state.end and _is_paused(self._state.findings())
        if action == "profile":
            return self._state.phase == "running"
        if action == "stacks":
            return bool(self._ranks)
        return action != "findings" or bool(self._state.all(records.FindingRecord))

    def action_attempt(self, step: int) -> None:
        self._shown, self._paused_sizes = self._shown + step, None
        self._read_training()
        self._draw()

    def action_findings(self) -> None:
        from .findings import FindingsDialog

        dialog = FindingsDialog(self._state, self.check_action("canary", ()))
        self.app.push_screen(dialog, self._follow_up)

    async def _follow_up(self, action: str | None) -> None:
        """A dialog's result may name the action that comes next."""
        if action:
            await self.run_action(action)

    def action_evidence(self) -> None:
        if found := self._state.findings():
            self._show_evidence(found[0])

    def action_stacks(self) -> None:
        from .stacks import StacksPage

        self.app.push_screen(StacksPage(self._state))

    def action_profile(self) -> None:
        from .profile import ProfilePage

        with errors_shown(self):
            self.app.push_screen(ProfilePage(self._state))

    def action_debug(self) -> None:
        from .debugger import DebuggerPage

        self.app.push_screen(DebuggerPage(self._state, self._selected_rank()))

    def action_ras(self) -> None:
        from .ras import AskNcclDialog, RasPage

        state = self._state

        def ask(agreed: bool | None) -> None:
            if agreed:
                with errors_shown(self):
                    self.app.push_screen(RasPage(state, requests.ask_nccl(state.folder)))

        if requests.last_ras_report(state.folder):
            self.app.push_screen(RasPage(state, None))
        else:
            self.app.push_screen(AskNcclDialog(state), ask)

    def action_details(self) -> None:
        from .details import Details

        self.app.push_screen(Details(self._state, self._selected_rank(), self._curve))

    def action_canary(self) -> None:
        last = self._states[-1]
        if (last.canary and last.canary.state == "finished") or requests.canary_is_busy(last):
            self._show_canary()
        else:
            self.action_start_canary()

    def action_start_canary(self) -> None:
        from .canary import StopForCanaryDialog

        last = self._states[-1]

        def start(confirmed: bool | None) -> None:
            if confirmed:
                with errors_shown(self):
                    requests.send_canary(last.folder)
                if requests.waiting(last.folder, requests.RunCanary):
                    self._show_canary()

        if last.end:
            start(True)
        else:
            self.app.push_screen(StopForCanaryDialog(last), start)

    def _show_canary(self) -> None:
        from .canary import CanaryDialog

        self.app.push_screen(CanaryDialog(self._states[-1]), self._follow_up)

    def action_attempts(self) -> None:
        from .attempts import AttemptsDialog

        self.app.push_screen(AttemptsDialog(self._states))

    def action_help(self) -> None:
        from .._dialogs.help import HelpDialog

        self.app.push_screen(HelpDialog(self.BINDINGS))

    def action_retry(self) -> None:
        from .._dialogs.retry import RetryDialog

        last = self._states[-1]

        def start(request: Request | None) -> None:
            if request:
                self._user_has_chosen = False
                with errors_shown(self):
                    control.submit(last.folder, request)

        self.app.push_screen(RetryDialog(last), start)

    def action_stop(self) -> None:
        from .._dialogs.stop import StopDialog

        def stop(confirmed: bool | None) -> None:
            if confirmed:
                requests.send_stop_options(self._run, dialog.options)
                with errors_shown(self):
                    control.stop(self._run)

        dialog = StopDialog(self._states[-1])
        self.app.push_screen(dialog, stop)
