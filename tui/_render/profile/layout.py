"""The one layout of a profile, for the terminal and the screen."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from statistics import fmean
from typing import Any

from ....probes._diagnosis.facts.attempt import group_by
from ....probes._diagnosis.profile import folding, losses
from ....probes._diagnosis.profile.measured import PARTS, Measured, Part, Profile, RankProfile
from ....probes._findings import Finding
from ....probes._text import capitalised, count, name_ranks, visible
from ..finding import as_text, headline, sections, wrapped

Row = list[tuple[str, str]]  # Pieces of text, each with a part of a step or another style's name.
# Each part has its own glyph, so that colour never stands alone.
_GLYPHS = dict(zip(PARTS, "▒█▚░▓■·", strict=True))
_NAMES = {"unsplit": "compute or communication", "gc": "garbage collection"}
_LONGEST_LABEL = 22
_LEAST_LINE = 0.03
_MOST_GAPS = 4
_MUCH = 0.25
_IDLE_GPU = 0.5


def rows(profile: Profile, found: Sequence[Finding], width: int, key: str = "") -> list[Row]:
    """Where there is colour, `key` replaces the legend's glyphs, which would join the bar."""
    ranks = folding.sampled(profile.ranks)
    shown: list[Row] = []

    def say(sentences: Iterable[str], style: str = "") -> None:
        shown.extend([(row, style)] for each in sentences for row in wrapped(visible(each), width))

    if ranks:
        say([_heading(list(ranks.values()))], "bold")
    say(gaps(profile), "warning")
    groups = folding.folded(ranks)
    labels = [_label(group.ranks) for group in groups]
    indent = max(map(len, labels), default=0) + 2
    for group, label in zip(groups, labels, strict=True):
        shown += ([], [(label.ljust(indent), "bold"), *_bar(group.shares, width - indent)])
        below = [*_legend(group.shares, width - indent, key)]
        below += _lines([ranks[r] for r in group.ranks], 3 if len(groups) <= 2 else 1)
        shown += ([(" " * indent, ""), *_cut(row, width - indent)] for row in below)
    if profile.state == "sampling" or not ranks:
        return shown
    for finding in found:
        shown.append([])
        say([headline(finding)], "warning")
        own = (section._replace(is_quoted=False) for section in sections(finding, finding.fixes))
        shown += ([(line, "")] for line in as_text(own, width))
    is_judged = found or any(rank.cut_short for rank in profile.ranks)
    measured = list(ranks.values())
    if notes := [*([] if is_judged else [_verdict(measured)]), *_limits(measured)]:
        shown.append([])
        say([" ".join(notes)])
    return shown


def _heading(ranks: list[Measured]) -> str:
    step, seconds = folding.step_seconds(ranks), max(each.seconds for each in ranks)
    extent = f"{count(len(ranks), 'rank')} over {seconds:.0f} s"
    if not step:
        return f"Measured on {extent}. No steps could be counted."
    return f"A step takes {losses.span(step)}, measured on {extent}."


def _label(ranks: tuple[int, ...]) -> str:
    label = name_ranks(ranks)
    return label if len(label) <= _LONGEST_LABEL else f"{len(ranks):,} ranks: {ranks[0]}, …"


def _bar(shares: dict[Part, float], width: int) -> Row:
    edges = [round(at * width) for at in accumulate((shares[part] for part in PARTS), initial=0.0)]
    return [(_GLYPHS[p] * (b - a), p) for p, (a, b) in zip(PARTS, pairwise(edges), strict=True)]


def _legend(shares: dict[Part, float], width: int, key: str) -> Iterator[Row]:
    row: Row = []
    for part in (part for part in PARTS if shares[part] >= 0.005):
        words = f" {_NAMES.get(part, part)} {shares[part]:.0%}  "
        if row and sum(len(piece) for piece, _ in row) + len(words) >= width:
            yield row
            row = []
        row += ((key or _GLYPHS[part], part), (words, ""))
    yield row


def _lines(ranks: list[Measured], most: int) -> Iterator[Row]:
    for line, share in folding.top_lines(ranks)[:most]:
        if share >= _LEAST_LINE:
            yield [(f"{share:5.0%}", line.part), (f" {line.place}  ", ""), (line.source, "muted")]


def _cut(row: Row, width: int) -> Row:
    if len("".join(piece for piece, _ in row).rstrip()) <= width:
        return row
    starts = accumulate((len(piece) for piece, _ in row), initial=1)
    kept = [(p[: max(0, width - at)], style) for (p, style), at in zip(row, starts, strict=False)]
    return [*kept, ("…", "muted")]


def _problem(rank: RankProfile) -> str | None:
    """Why the rank has given less than the whole profile."""
    measured = rank.measured
    after = f"after {measured.seconds:.0f} s" if measured and rank.has_samples else ""
    if measured and measured.problem:
        return f"could not be sampled: {measured.problem}"
    if rank.cut_short == "ended":
        return f"ended {after or 'before the first answer'}"
    if rank.cut_short == "silent":
        return f"stopped answering {after}" if after else "gave no answer"
    if measured and rank.cut_short == "stands":
        place = f", at {os.path.basename(measured.stands_at)}" if measured.stands_at else ""
        return f"made no step in the last {measured.stands_for:.0f} s{place}"
    return None


def gaps(profile: Profile) -> list[str]:
    """Nothing for a whole profile. The few ranks come first, as the many tend to wait for them."""

    def kind(rank: RankProfile) -> object:
        measured = rank.measured or Measured("")
        return rank.cut_short, rank.has_samples, measured.stands_at, measured.problem

    alike = sorted(group_by(filter(_problem, profile.ranks), kind), key=len)
    told = [f"{name_ranks(r.rank for r in own)} {_problem(own[0])}" for own in alike[:_MOST_GAPS]]
    if rest := sum(map(len, alike[_MOST_GAPS:])):
        told.append(f"{count(rest, 'other rank')} did not finish either")
    lead = "The profile is partial: " if folding.sampled(profile.ranks) else ""
    sentences = [capitalised(lead + "; ".join(told) + ".")] if told else []
    if any(rank.cut_short == "silent" for rank in profile.ranks):
        sentences.append(
            "A rank can't answer if it is stopped, holds the GIL, has no hook or can't be reached."
        )
    return sentences


def _verdict(ranks: list[Measured]) -> str:
    """For a profile without a finding."""
    if not losses.is_training(ranks):
        return "A step is counted at a backward pass. The job may be starting, or not training."
    transfer, other = (min(each.share(p) for each in ranks) for p in ("communication", "other"))
    share = max(transfer, other)
    if share < _MUCH:
        return "Little time is lost to input, checkpoints, garbage collection or a slow rank."
    lead = f"Every rank spends at least {share:.0%} of its time"
    gain = f"so the job could run up to {1 / (1 - min(share, 0.98)):.1f} times as fast"
    if transfer > other:
        return (
            f"{lead} in communication, {gain}. Average less often, with larger batches or with "
            "`no_sync` around accumulated steps, or send less, with DDP's `bf16_compress_hook`."
        )
    return f"{lead} outside the model, the loader and checkpoints, {gain}. See its lines above."


def _limits(ranks: list[Measured]) -> Iterator[str]:
    """What the way of measuring leaves open."""
    ways = {each.seen_by for each in ranks}
    if "py-spy" in ways:
        yield (
            "py-spy took these samples from outside. It sees neither garbage collection nor the "
            "GPU, and takes each backward pass for a step. `ranktop hook install` lets later jobs "
            "measure themselves."
        )
    if "python" in ways:
        yield (
            "The GPU can't be asked under CUDA graphs or ROCm, so these are Python's times. The "
            "GPU may have had work during the input."
        )
    if on_gpu := [each for each in ranks if each.seen_by == "gpu"]:
        idle = 1 - fmean(min(1, each.gpu_busy / each.seconds) for each in on_gpu)
        yield f"The shares are of the GPU's time. It had no work for {idle:.0%} of that."
        if fmean(each.share("compute") for each in on_gpu) > 1 - idle + _IDLE_GPU:
            yield "Python is the limit, so try larger batches or `torch.compile`."
        if any(each.share("unsplit") >= 0.005 for each in on_gpu):
            yield "Its wait for a collective looks like compute, except for DDP's gradients."
    step = folding.step_seconds(ranks)
    if step and 2 * step > max(each.seconds for each in ranks):
        yield f"Fewer than two steps fell into the profile. Try --seconds {4 * step:.0f}."


def as_json(rank: RankProfile) -> dict[str, Any]:
    """What can't be told apart counts as `other`, so that none of the six shares is a guess."""
    measured = rank.measured or Measured("")
    shares = {part: round(measured.share(part), 4) for part in PARTS}
    unsplit = shares.pop("unsplit")
    shares["other"] = round(shares["other"] + unsplit, 4) if rank.has_samples else 1
    largest = max(shares, key=shares.__getitem__)
    shares[largest] = round(shares[largest] + 1 - sum(shares.values()), 4)
    lines = folding.top_lines([measured]) if rank.has_samples else []
    return {
        "type": "profile",
        "rank": rank.rank,
        "host": rank.host,
        "seconds": round(measured.seconds, 3),
        "step_seconds": measured.step_seconds,
        "shares": shares,
        "compute_or_communication": unsplit,
        "lines": [
            {"file": each.file, "line": each.line, "share": round(s, 4), "source": each.source}
            for each, s in lines
        ],
        "seen_by": measured.seen_by if rank.has_samples else None,
        "partial": _problem(rank),
    }
