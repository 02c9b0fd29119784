"""The panes of one attempt, and the keys that move among them and within their logs."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path

from textual.screen import Screen
from textual.worker import get_current_worker

from ...launchers._store import records, secrets
from ...launchers._store.logs.cuts import cut_of
from ...launchers._store.state import AttemptState
from ...probes._findings import Finding
from ...probes._text import count, one_line
from .._dialogs.dialog import copy
from .._logs import search
from .._logs.logfile import LogFile
from .._logs.merging import Row
from .._logs.search import Hit, Matcher
from .._render.outdated import missing_output
from .._widgets.gauge import gauge_for
from .._widgets.log_view import LogPosition, Place
from .._widgets.pane import PaneContent
from .._widgets.pane_grid import PaneGrid

_SIDEWAYS = 16
_CULPRITS_FIRST = 2
_END = 1 << 62
_Source = tuple[int | None, int]  # A rank, or None and a node's number for its launcher.


class PanesScreen(Screen[None]):
    def __init__(self) -> None:
        super().__init__()
        self._views: dict[Path, LogPosition] = {}
        self._secrets_of = lru_cache(1)(secrets.of_attempt)  # It reads the job, with all its hosts.
        self._ranks: list[int] = []  # In the order of their panes.
        self._ordered: object = None  # What that order was made from.
        self._pinned: set[int] = set()
        self._launchers = False
        self._user_has_chosen = False
        self._paused_sizes: dict[str, int] | None = None  # Each log's size when it was paused.
        self._lines_while_paused = 0
        self._search_text = self._search_note = ""
        self._marked: LogPosition | None = None
        self._grid = PaneGrid()

    @property
    def _state(self) -> AttemptState:
        raise NotImplementedError

    def _draw(self) -> None:
        raise NotImplementedError

    def _draw_panes(self, states: dict[int, tuple[str, str]]) -> None:
        state, found = self._state, self._state.findings()
        blamed = set(found[0].ranks) if found and found[0].severity != "info" else set()
        blamed.intersection_update(states)
        selected = self._selected_rank()
        if self._ordered != (wanted := (states, blamed, {*self._pinned}, self._grid.size)):
            self._ordered, self._ranks = wanted, self._in_order(list(states), blamed)
        ranks = self._ranks
        if not self._user_has_chosen:
            self._launchers = self._shows_launchers()
            selected = min(blamed, default=selected)
        if self._launchers:
            self._grid.show(len(state.folder.job.hosts), self._launcher_pane)
            return
        if selected in states:
            self._grid.selected = ranks.index(selected)
        self._grid.show(
            len(ranks), lambda i: self._rank_pane(ranks[i], states[ranks[i]], ranks[i] in blamed)
        )

    def _shows_launchers(self) -> bool:
        """Until a command has started its own ranks, its output is all there is to see."""
        state = self._state
        unseen = not any(rank.pid for rank in state.all(records.Rank))
        if state.plan and state.plan.launcher == "sbatch":
            return unseen
        spawns = bool(state.plan and state.plan.launcher == "none")
        return bool(self._ranks) and unseen and (spawns or state.phase == "failed")

    def _in_order(self, ranks: list[int], blamed: set[int]) -> list[int]:
        """Where not all fit, the first page goes to those that matter."""
        if len(ranks) <= self._grid.room(len(ranks)):
            return ranks
        first = [*sorted(blamed)[:_CULPRITS_FIRST], ranks[0], *sorted(self._pinned & {*ranks})]
        return list(dict.fromkeys([*first, *ranks]))

    def _selected_rank(self) -> int | None:
        if self._launchers or not self._ranks:
            return None
        return self._ranks[self._grid.selected % len(self._ranks)]

    def _ranks_in_view(self) -> list[int]:
        return [] if self._launchers else self._ranks[self._grid.page.start : self._grid.page.stop]

    def _notes(self) -> list[str]:
        paused = f"paused, {count(self._lines_while_paused, 'new line')}; space resumes"
        return list(filter(None, [paused * (self._paused_sizes is not None), self._search_note]))

    def _view(self, rank: int | None, node: int) -> LogPosition:
        path = self._state.folder.log(rank, node)
        if not (view := self._views.get(path)):
            view = LogPosition(LogFile(path, self._secrets_of(self._state.folder)))
            self._views[path] = view
        view.limit = None if self._paused_sizes is None else self._paused_sizes.get(path.name, 0)
        return view

    def _rank_pane(self, number: int, shown: tuple[str, str], blamed: bool) -> PaneContent:
        rank = self._state.get(records.Rank, number)
        assert rank
        name = f"rank {number} · {rank.host}" + " · pinned" * (number in self._pinned)
        name += f" · {gap}" if (gap := missing_output(self._state, number)) else ""
        gauge = gauge_for(self._state, rank)
        return PaneContent(name, *shown, gauge, self._view(number, 0), blamed)

    def _launcher_pane(self, node: int) -> PaneContent:
        host, phase = self._state.folder.job.hosts[node].name, self._state.phase
        return PaneContent(f"launcher · {host}", phase, phase, None, self._view(None, node), False)

    def _selected_source(self) -> _Source:
        self._user_has_chosen = True
        rank = self._selected_rank()
        return (None, self._grid.selected) if rank is None else (rank, 0)

    def _selected_view(self) -> LogPosition:
        return self._view(*self._selected_source())

    def _go_to(self, rank: int | None, node: int = 0) -> None:
        if rank is None or rank in self._ranks:
            self._user_has_chosen, self._launchers = True, rank is None
            self._grid.selected = node if rank is None else self._ranks.index(rank)
            self._draw()

    def _go_to_rank(self, rank: int | None) -> None:
        if rank is not None:
            self._go_to(rank)

    def on_pane_grid_touched(self) -> None:
        self._user_has_chosen = True
        self._draw()

    def on_pane_grid_outdated(self) -> None:
        self._draw()

    def action_select(self, step: int) -> None:
        self._user_has_chosen = True
        self._grid.selected += step
        self._draw()

    def action_zoom(self) -> None:
        self._user_has_chosen = True
        self._grid.zoomed = not self._grid.zoomed
        self._draw()

    def action_back(self) -> None:
        if self._marked or self._search_note:
            self._cancel_search()
            self._mark(None)
            self._draw()
        elif self._grid.zoomed:
            self.action_zoom()
        elif self._launchers:
            self.action_launchers()

    def action_move(self, rows: int) -> None:
        self._user_has_chosen = True
        if pane := self._grid.selected_pane:
            pane.log_view.move(rows)
        self._draw()

    def action_page(self, pages: int) -> None:
        if pane := self._grid.selected_pane:
            self.action_move(pages * max(1, pane.log_view.size.height - 1))

    def action_top(self) -> None:
        self._selected_view().top = Place(0, 0)
        self._draw()

    def action_follow(self) -> None:
        self._selected_view().top = self._paused_sizes = None
        self._selected_view().catch_up()
        self._mark(None)
        self._draw()

    def action_sideways(self, steps: int) -> None:
        view = self._selected_view()
        view.left = 0 if self._grid.wrap else max(0, view.left + steps * _SIDEWAYS)
        self._draw()

    def action_wrap(self) -> None:
        self._grid.wrap = not self._grid.wrap
        self._draw()

    def action_launchers(self) -> None:
        self._user_has_chosen = True
        self._launchers, self._grid.selected = not self._launchers, 0
        self._draw()

    def action_pause(self) -> None:
        sizes = {output.file: output.end for output in self._state.all(records.Output)}
        # What is in view stays just as it is.
        shown = ((path, view) for path, view in self._views.items() if self._grid.shows(view))
        sizes |= {path.name: view.cut.offset(view.end) for path, view in shown}
        self._paused_sizes = sizes if self._paused_sizes is None else None
        self._lines_while_paused = 0
        self._draw()

    def action_pin(self) -> None:
        if (rank := self._selected_source()[0]) is not None:
            self._pinned ^= {rank}
            self._draw()

    def action_heat_map(self) -> None:
        from .heat_map import HeatMap

        heat_map = HeatMap(self._state, self._selected_rank(), self._pinned)
        self.app.push_screen(heat_map, self._go_to_rank)

    def action_merged(self) -> None:
        from .merged import MergedScreen

        def show(row: Row | None) -> None:
            if row:
                output, names = row.chunk.output, [log.name for log in self._logs()]
                place = cut_of(self._state.folder.path / output.file).place(output.start)
                start = Hit(names.index(output.file) if output.file in names else 0, place)
                match = search.for_text(row.text.decode("utf-8", "ignore")[:200])
                self._find("that line", match, start, True)

        self.app.push_screen(MergedScreen(self._state), show)

    def action_copy(self) -> None:
        view, pane, run = self._selected_view(), self._grid.selected_pane, self._state.folder.run
        if view.shown_mark is None:
            copy(self, run, pane.log_view.lines_in_view() if pane else [], "the pane's lines")
        else:
            line = next(view.file.after(view.shown_mark), None)
            copy(self, run, line.text.split("\n")[:1] if line else [], "the line")

    def _sources(self) -> list[_Source]:
        nodes = range(len(self._state.folder.job.hosts))
        return [*((rank, 0) for rank in sorted(self._ranks)), *((None, node) for node in nodes)]

    def _logs(self) -> list[Path]:
        return [self._state.folder.log(*source) for source in self._sources()]

    def action_search(self) -> None:
        from .._dialogs.prompt import Prompt

        # At the end of a log, the latest match is the nearest.
        forwards = self._selected_view().top is not None
        self._start_search(partial(search.prepare, self._logs(), self._here(forwards), forwards))

        def take(wanted: str | None) -> None:
            self._cancel_search()
            if wanted:
                self._search_text = wanted
                self._mark(None)
                self.action_next_match(forwards)

        self.app.push_screen(Prompt("Search all ranks:", self._search_text), take)

    def action_next_match(self, forwards: bool) -> None:
        if wanted := self._search_text:
            self._find(f"“{wanted}”", search.for_text(wanted), self._here(forwards), forwards)

    def action_next_error(self, forwards: bool) -> None:
        here, view = self._here(forwards), self._selected_view()
        is_fresh = forwards and view.mark is None and view.top is None
        start = here._replace(line=0) if is_fresh else here
        self._find("an error", search.for_errors, start, forwards)

    def _show_evidence(self, finding: Finding) -> None:
        """Its first line from a log; else the pane of the rank that it blames."""
        quoted = (item for item in finding.evidence if item.source == "log" and item.text)
        item = next(quoted, None)
        self._go_to_rank(item.rank if item else next(iter(finding.ranks), None))
        if item:
            # The hook names an exception without its module, and a long line is cut.
            match = search.for_text(one_line(item.text, 120).removesuffix("…"))
            self._find("its evidence", match, self._here(False)._replace(line=_END), False)

    def _here(self, forwards: bool) -> Hit:
        sources, source, view = self._sources(), self._selected_source(), self._selected_view()
        line = view.top.line if view.top else _END
        if view.mark is not None:
            line = view.mark + forwards
        return Hit(sources.index(source) if source in sources else 0, line)

    def _find(self, what: str, match: Matcher, after: Hit, forwards: bool) -> None:
        sources, logs, folder = self._sources(), self._logs(), self._state.folder

        def work(is_cancelled: Callable[[], bool]) -> None:
            hit = search.find(logs, after, forwards, match, is_cancelled)
            if not is_cancelled():
                self.app.call_from_thread(show, hit)

        def show(hit: Hit | None) -> None:
            self._search_note = "" if hit else f"{what} was not found in any log"
            if hit and self._state.folder is folder:
                self._paused_sizes = None
                view = self._view(*sources[hit.log])
                self._mark(view, hit.line)
                start = view.shown_mark or 0
                above = next(view.file.before(start), None)
                pane = self._grid.selected_pane
                is_short = above and pane and len(above.text) < 2 * pane.log_view.size.width
                view.top = Place(above.start if above and is_short else start, 0)
                self._go_to(*sources[hit.log])

        if sources:
            self._start_search(work, f"looking for {what}…")
            self._draw()

    def _start_search(self, work: Callable[[Callable[[], bool]], None], note: str = "") -> None:
        """In a thread, so that the screen never waits. `work` can ask whether it was cancelled."""
        self._search_note = note
        in_thread = partial(work, lambda: get_current_worker().is_cancelled)
        self.run_worker(in_thread, group="search", description="log", thread=True, exclusive=True)

    def _cancel_search(self) -> None:
        self.workers.cancel_group(self, "search")
        self._search_note = ""

    def _mark(self, view: LogPosition | None, line: int | None = None) -> None:
        if self._marked:
            self._marked.mark = self._marked.shown_mark = None
        self._marked = view
        if view:
            view.catch_up()
            view.mark = line
            view.shown_mark = None if line is None else view.file.start_of(line)
