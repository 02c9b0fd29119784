"""The styles of the panes, looked up once for each theme."""

from __future__ import annotations

from rich.segment import Segment
from rich.style import Style
from textual.content import Content
from textual.widget import Widget

Row = list[Segment]
PARTS = (
    *("error", "echo", "found", "gauge"),
    *("edge", "edge-blamed", "edge-selected", "edge-selected-blamed"),
)


class PaneStyles:
    def __init__(self, widget: Widget) -> None:
        self.console = widget.app.console
        self._visual = {part: widget.get_visual_style(f"pane--{part}") for part in PARTS}
        self._visual["plain"] = widget.visual_style

    def __getitem__(self, part: str) -> Style:
        return self._visual[part].rich_style

    def row(self, content: Content, part: str = "plain") -> Row:
        return content.render_segments(self._visual[part])
