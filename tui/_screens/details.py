"""The details page: a GPU's history, the loss, the placement, the variables and the commands."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.content import Content

from ...launchers._progress.attempts import Curve
from ...launchers._spec.secrets import masked
from ...launchers._store import records
from ...launchers._store.state import AttemptState
from ...probes._text import count, name_some
from .._dialogs.dialog import WAYS_OUT, Body, copy
from .._render import words
from .._render.commands import commands
from .._render.graph import Axis
from .._render.outdated import old_readings
from .._widgets.marks import MUTED, mark, text
from .._widgets.plots import beside, plot, training_line, training_plots
from .page import TextPage, tabs

_TABS = ("GPU", "training", "placement", "variables", "commands")
_MOST_LINES = 400
_Series = tuple[str, list[float | None], float, Callable[[float], str]]


class Details(TextPage):
    NAME = "details"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("tab", "turn(1)", "next view", priority=True),
        Binding("shift+tab", "turn(-1)", show=False, priority=True),
        Binding("x", "other_axis", "time or steps"),
        Binding("y", "copy", "copy"),
        Binding("d", "dismiss", show=False),
        *WAYS_OUT,
    ]

    def __init__(self, state: AttemptState, rank: int | None, curve: Curve) -> None:
        super().__init__(state)
        self._rank = rank
        self._curve = curve
        self._tab = 0
        self._by_time = True

    def _lines(self) -> list[Content]:
        if (tab := _TABS[self._tab]) in ("variables", "commands"):  # These are worked out once.
            return self._variables if tab == "variables" else self._commands
        return (self._history, self._loss, self._placement)[self._tab]()

    def _draw(self) -> None:
        self.status.show(tabs(_TABS, self._tab))
        self.show_lines(self._lines(), _MOST_LINES)

    def action_turn(self, step: int) -> None:
        self._tab = (self._tab + step) % len(_TABS)
        self._draw()
        self.query_one(Body).scroll_home(animate=False)
        self.refresh_bindings()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        return action != "other_axis" or _TABS[self._tab] == "training"

    def action_other_axis(self) -> None:
        self._by_time = not self._by_time
        self._draw()

    def action_copy(self) -> None:
        copy(self, self.state.folder.run, [line.plain for line in self._lines()], "this view")

    def _history(self) -> list[Content]:
        state, rank = self.state, self.state.get(records.Rank, self._rank)
        latest = state.get(records.Load, rank.host) if rank else None
        if not rank or not latest or not state.last_load(rank.rank):
            return [text("There is no reading of this rank yet.", MUTED)]
        name = f"rank {rank.rank} on {rank.host}"
        gpu = state.gpu_of(rank.rank)
        series = _of_gpu(state, gpu) if gpu else _of_process(state, rank.rank)
        name += f", GPU {gpu.index} {gpu.name or ''}" if gpu else ", which is on no GPU"
        name += f", {old}" if (old := old_readings(state, rank.host)) else ""
        lines = [text(f"{name}: its last {count(len(series[0][1]), 'reading')}", "bold")]
        size = (self.size.width // 2 - 3, max(5, (self.size.height - 7) // 2))
        times = state.history_times(len(series[0][1]), gpu or latest)
        for pair in (series[:2], series[2:]):
            lines += beside([_titled(one, times, size, gpu.unknown if gpu else {}) for one in pair])
        return lines

    def _loss(self) -> list[Content]:
        curve, (width, height) = self._curve, self.size
        if not curve.points and not curve.step_times:
            missing = (
                f"No {curve.progress.metric} has been seen in the first or the last rank's log."
            )
            return [text(missing, MUTED), text("`metric` in ranktop.toml names your own.", MUTED)]
        plots = training_plots(curve, self._by_time, (width - 4, max(7, height - 7)))
        return [training_line(curve, width - 4), *plots]

    def _placement(self) -> list[Content]:
        gpus = self.state.all(records.Gpu)
        if not gpus:
            return [text("No node shows a GPU.", MUTED)]
        users: dict[object, set[int]] = {}
        labels: dict[tuple[str, int], str] = {}
        for gpu in gpus:
            own = [rank for rank in gpu.ranks or () if self.state.gpu_of(rank) is gpu]
            names = ",".join(str(r) if r in own else f"({r})" for r in gpu.ranks or ())
            is_unknown = gpu.ranks is None or self.state.old_since(gpu.host)
            labels[gpu.host, gpu.index] = "?" if is_unknown else names or "–"
            if not gpu.instances:  # Ranks on different MIG instances don't clash.
                users.setdefault(gpu.uuid or id(gpu), set()).update(own)
        shared = {(g.host, g.index) for g in gpus if len(users.get(g.uuid or id(g), ())) > 1}
        clashing = {host for host, _ in shared}
        hosts = sorted(dict.fromkeys(host for host, _ in labels), key=lambda h: h not in clashing)
        indices = sorted({index for _, index in labels})
        pad, size = max(map(len, hosts)), max(5, *map(len, labels.values())) + 2

        def cell(place: tuple[str, int]) -> Content:
            label = labels.get(place, "").ljust(size - 1)
            return mark("error", label) if place in shared else text(f" {label}")

        lines = [
            text("The ranks on each GPU. ✗ is shared, (3) an extra context, – free.", MUTED),
            text(" " * (pad + 1) + "".join(f" GPU{i}".ljust(size) for i in indices), "bold"),
        ]
        for host in hosts:
            cells = (cell((host, index)) for index in indices)
            lines.append(Content.assemble(text(host.ljust(pad + 1), "bold"), *cells))
        return lines

    @cached_property
    def _variables(self) -> list[Content]:
        plan = self.state.folder.plan()
        settings = {node.host: dict(node.setting().env) for node in (plan.nodes if plan else ())}
        for node in self.state.all(records.Versions):
            own = settings.setdefault(node.host, {})
            for name in ("python", "torch", "nccl", "driver"):
                if version := getattr(node, name):
                    own[f"({name})"] = version
        lines = []
        for name in sorted({name for env in settings.values() for name in env}):
            hosts: dict[str | None, list[str]] = {}
            for host, env in settings.items():
                hosts.setdefault(env.get(name), []).append(host)
            if len(hosts) > 1:
                lines.append(text(name, "bold"))
                for value, names in sorted(hosts.items(), key=lambda item: len(item[1])):
                    shown = "unset" if value is None else masked(name, value)
                    lines.append(text(f"  {name_some(names)}: {shown}"))
        scope = "Compared: the job's variables, the nodes' GPU and network variables, NCCL_DEBUG "
        return [
            *(lines or [text("Nothing differs between the nodes.")]),
            text(scope + "and versions.", MUTED),
        ]

    @cached_property
    def _commands(self) -> list[Content]:
        return list(map(text, commands(self.state)))


def _of_gpu(state: AttemptState, gpu: records.Gpu) -> list[_Series]:
    def of(name: str) -> list[float | None]:
        return state.history(name, gpu.host, gpu.index)

    return [
        ("utilization", of("utilization"), 100, lambda v: f"{v:.0f}%"),
        ("memory", of("memory_used"), gpu.memory_total or 0, words.size),
        ("power", of("power"), 0, lambda v: f"{v:.0f} W"),
        ("temperature", of("temperature"), 100, lambda v: f"{v:.0f} °C"),
    ]


def _of_process(state: AttemptState, rank: int) -> list[_Series]:
    return [
        ("CPU", state.history("cpu", rank), 100, lambda v: f"{v:.0f}%"),
        ("memory", state.history("memory", rank), 0, words.size),
    ]


def _titled(
    series: _Series, times: list[float], size: tuple[int, int], unknown: Mapping[str, str]
) -> list[Content]:
    name, values, top, label = series
    last = values[-1] if values else None
    reading = unknown.get(name, "unknown") if last is None else label(last)
    y = Axis(0, max(top, *(value or 0 for value in values), 1), label)
    line = list(zip(times, values, strict=False))
    return plot(f"{name.replace('iz', 'is')}: {reading}", line, Axis.of_time(times), y, size)
