"""Reads stacks: those that the hook sent, and tracebacks in a log."""

from __future__ import annotations

import re
from functools import lru_cache

from ..._node.common.frame_patterns import C10D_FILE, is_backward
from ..._node.common.frames import is_own
from ..._observations import Frame, Stack
from ..._text import visible

_MARGIN = re.compile(r"^(?:\[rank\d+\]: ?)?(?:  \| )?")  # torch's, and an exception group's.
FRAME = re.compile(r'\s+File "(?P<file>.+)", line (?P<line>\d{1,9})(?:,? in (?P<function>.+))?')
DUMP = "Fatal Python error"  # With this, faulthandler begins.
_THREAD = re.compile(r"(?m)^(Stack|Current thread|Thread) .*most recent call first\):$")
_NOT_OWN = re.compile(
    r"^<|/[Ll]ib(?:64)?/python3\.\d+/|/site-packages/|/bin/(?:torchrun|accelerate|deepspeed)$"
    r"|/ranktop_node/|\.p(?:yx|xi)$"
)
# A library's repository, which is named after its package, and the package in it.
_CHECKOUT = re.compile(
    r"(?P<root>.*/[^/]*(?P<library>transformers|accelerate|diffusers|peft|trl|deepspeed|torch"
    r"|lightning|vllm|sglang|verl|megatron|nemo|fairseq|apex|timm|detectron2|mmcv|mmengine"
    r"|datasets|flash|xformers|colossalai|openrlhf)[^/]*/)(?:src/|python/)?"
    r"(?:pytorch_)?(?P=library)(?:_attn|_fabric|vision|titan|tune)?/",
    re.IGNORECASE,
)
# A compiled pattern's method has no frame. `search` alone proves nothing: faiss has one too.
_REGEX_CALL = re.compile(
    r"\b(?:re|regex)\.\w+\(|\.(?:fullmatch|subn|findall)\("
    r"|(?i:pattern|regexp?|(?:\b|_)(?:re|rx|pat))\.(?:match|search|sub|split)\("
    r"|\b[A-Z_][A-Z\d_]+\.(?:sub\(|(?:match|search)\([^,()]*[()])"
)


def own_frame(stack: Stack) -> Frame | None:
    """The innermost frame of the user's code, else the innermost of all."""
    own = [frame for frame in stack if frame.own]
    mine = (frame for frame in reversed(own) if not _is_in_checkout(frame.file, own[0].file))
    return next(mine, stack[-1] if stack else None)


def _is_in_checkout(file: str, script: str) -> bool:
    """Of a library that the script uses. A script that lies in the checkout is working on it."""
    checkout = _CHECKOUT.match(file)
    if not checkout or file == script:
        return False
    # The scripts that a library ships are copied and edited, and its package is not.
    return not script.startswith(checkout["root"]) or "/examples/" in script


def below_own(stack: Stack) -> Stack:
    """The library's frames that the user's innermost line has called."""
    own = [depth for depth, frame in enumerate(stack) if frame.own]
    return stack[own[-1] + 1 :] if own else stack


@lru_cache(256)
def at_place(stack: Stack, own_only: bool = False) -> str:
    frame = own_frame(stack)
    return f" at {frame.place}" if frame and (frame.own or not own_only) else ""


def may_communicate(stack: Stack) -> bool:
    return any(f.file.endswith(C10D_FILE) or is_backward(f.file, f.function) for f in stack)


def is_in_regex(stack: Stack) -> bool:
    return any(
        frame.file.endswith(("/re/__init__.py", "/re.py")) or _REGEX_CALL.search(frame.source)
        for frame in stack[-1:]
    )


def show(stack: Stack, most: int = 6) -> str:
    """The user's innermost frames, and then the innermost library frames below them."""
    own = [position for position, frame in enumerate(stack) if frame.own][-most:]
    below = range(
        max(own[-1] + 1, len(stack) - 3) if own else max(0, len(stack) - most), len(stack)
    )
    shown = [stack[position] for position in (*own, *below)]
    return "\n".join(
        f"{frame.file}:{frame.line} in {frame.function}"
        + (f"\n    {frame.shown_source}" if frame.source else "")
        for frame in shown
    )


def crash_stack(tail: str) -> Stack:
    """The stack that faulthandler printed as the process died."""
    threads = _dumped_threads(tail)
    return next((stack for head, stack in threads if not head.startswith("Thread")), ())


def main_crash_stack(tail: str) -> Stack:
    """That of the main thread, which is printed last, where another thread aborted."""
    return next((stack for _, stack in reversed(_dumped_threads(tail))), ())


def _dumped_threads(tail: str) -> list[tuple[str, Stack]]:
    _, found, dump = tail.rpartition(DUMP)
    _, *parts = _THREAD.split("\n".join(lines_of(dump))) if found else [""]
    stacks = (frames_in(text.split("\n"))[::-1] for text in parts[1::2])
    return list(zip(parts[::2], stacks, strict=True))


def is_own_elsewhere(file: str) -> bool:
    """For a path of another machine, whose standard library is not where ours is."""
    return is_own(file) and not _NOT_OWN.search(file.replace("\\", "/"))


def lines_of(text: str) -> list[str]:
    return [_MARGIN.sub("", visible(line)) for line in text.rstrip().split("\n")]


def frames_in(lines: list[str]) -> Stack:
    frames = []
    for line, following in zip(lines, [*lines[1:], ""], strict=True):
        if match := FRAME.match(line):
            own = is_own_elsewhere(match["file"])
            source = following.strip() if own and following.startswith("    ") else ""
            function = match["function"] or "<module>"
            frames.append(Frame(match["file"], int(match["line"]), function, own, source))
    return tuple(frames)
