"""Python's own exceptions, and the next step for one of which nothing more is known."""

from __future__ import annotations

from ..._findings import manual_fix
from ..._text import one_line
from .case import Advice, Case, Hint, first_of
from .packages import INSTALLED

_ID = "edit-script"
_BUILT_IN = "str|int|float|list|tuple|dict|bool|set|Tensor|numpy.ndarray"
_DEBUGGER = "To look at the values, run it under `python -m pdb -c continue`."

HINTS = (
    Hint(
        "set-variable",
        (r"^KeyError: '(?P<name>\w+)'",),
        "Set the environment variable {name}",
        "The code{at} reads it. Export it for the ranks of every node.",
        within=("/os.py:__getitem__", "<frozen os>:__getitem__"),
    ),
    Hint(
        _ID,
        (r"Key '(?P<key>[^']+)' (?:is )?not in", r"Missing (?:key|mandatory value:) (?P<key>\S+)",
         r"Interpolation key '(?P<key>[^']+)'",
         r"'(?:Namespace|\w*Arguments|Args)' object has no attribute '(?P<key>\w+)'"),
        "Add the option {key}, or correct its name{at}",
        "The config or the argument parser doesn't define it. It may be from another version of "
        "the code. A Hydra override adds a new key with +{key}=VALUE.",
    ),
    Hint(
        _ID,
        (r"is not in the (?P<registry>\S+) registry", r"found in '(?P<registry>\w+)' registry"),
        "Register that name in the {registry} registry, or correct it in the config",
        "Import the module that defines it before the config is built. Check also that the job "
        "imports your copy of the package, and not an installed one.",
    ),
    Hint(
        _ID,
        (r"^KeyError: (?P<key>.+)",),
        "Provide the key {key}, or correct it{at}",
        "Print the keys that are there. The record, the config or the checkpoint may use another "
        "name, or only some samples may lack it.",
    ),
    Hint(
        _ID,
        (r"unexpected keyword argument '(?P<name>\w+)'",),
        "Remove or rename the argument {name}{at}",
        "The function doesn't take it. If the function is a library's, the code was written for "
        "another version of it: install the one that the project's requirements name.",
    ),
    Hint(
        _ID,
        (r"missing \d+ required \S+ arguments?", r"positional arguments? but \d+",
         "got multiple values for"),
        "Match the call{at} to the function's signature",
        "If either side is a library's, the code was written for another version of it: install "
        "the one that the project's requirements name.",
    ),
    Hint(
        _ID,
        ("^(?:Type|Attribute)Error.{0,200}NoneType",),
        "Find which value{at} is None",
        "Follow it back to an option or a variable that was not set, a function that returns "
        "nothing, a file that could not be read, or an object that only rank 0 creates.",
    ),
    Hint(
        _ID,
        (r"partially initialized module '(?P<name>[\w.]+)'",),
        "Break the circular import of {name}",
        "Check also that no file of yours has the name of a package.",
    ),
    Hint(
        _ID,
        (r"cannot import name '(?P<name>\w+)' from '(?P<module>[\w.]+)'",),
        "Define {name} in {module}, or correct the import{at}",
        "The error shows which file was imported. It may be another version, or hide a package of "
        "the same name.",
    ),
    Hint(
        "python-path",
        ("attempted relative import",),
        "Start the script as a module",
        "Use -m package.module from the project's top folder, or make the import absolute.",
    ),
    Hint(
        _ID,
        (rf"'(?P<type>{_BUILT_IN})' object has no attribute '(?P<name>\w+)'",),
        "Find why the value{at} is a {type}",
        "The code expects an object with .{name}. Print the value, and check what produced it.",
    ),
    Hint(
        _ID,
        (r"'(?P<type>[\w.]+)' (?:object )?has no attribute '(?P<name>\w+)'",),
        "Find why {type} has no {name}{at}",
        "Check the spelling, and that it is set before this line on every rank. If the class is a "
        "library's, install the version that the code was written for.",
    ),
    Hint(
        _ID,
        (r"name '(?P<name>\w+)' is not defined", r"local variable '(?P<name>\w+)'"),
        "Define {name} before it is used{at}",
        "Look for a missing import, or for a branch or an empty loop that skips the assignment, "
        "such as `if rank == 0`.",
    ),
    Hint(
        _ID,
        ("(?:too many|not enough) values to unpack", "cannot unpack non-iterable"),
        "Unpack as many values{at} as there are",
        "Print what is unpacked. A batch, a shape or a library's result has another form than the "
        "code expects.",
    ),
    Hint(
        _ID,
        ("^IndexError", "is out of bounds for"),
        "Compare the index{at} with the length",
        "Print both. Look for a list that is empty because no file was found, a short last batch, "
        "or a global rank where the local one belongs.",
    ),
    Hint(
        _ID,
        ("^ZeroDivisionError",),
        "Find why the divisor{at} is 0",
        "A loader is empty when a rank has fewer samples than one batch. An interval that is "
        "rounded down can be 0 too.",
    ),
    Hint(
        _ID,
        ("^StopIteration",),
        "Handle the end of the iterator{at}",
        "The data ran out, or was empty. Start the loader again, or take fewer steps.",
    ),
    Hint(
        _ID,
        (r"Object of type (?P<type>\w+) is not JSON serializable",),
        "Convert the {type} before it is written as JSON{at}",
        "Use .item(), .tolist() or str(), or pass default=str to json.dump.",
    ),
    Hint(
        _ID,
        ("invalid literal for int", "could not convert string to float",
         r"(?:supported between instances of|unsupported operand type).{0,40}'str'"),
        "Check the text that is used as a number{at}",
        "Print it. A shell variable may be empty, an argument may lack type=, and YAML reads 1e-4 "
        "as text unless it is written 1.0e-4.",
    ),
    Hint(
        _ID,
        ("^(?:Syntax|Indentation|Tab)Error", r"for \|: '[\w.]+' and",
         "'type' object is not subscriptable"),
        "Correct the syntax{at}, or use a newer Python",
        "If the code runs elsewhere, compare `python --version` there and in the job.",
    ),
    Hint(
        _ID,
        ("indices must be integers", "object is not (?:callable|subscriptable|iterable)",
         "has no len", "cannot be interpreted as an integer", "unsupported operand type",
         r"argument.{0,60}must be .{0,60}not \w+", "invalid combination of arguments",
         "too many dimensions 'str'", "can only concatenate", "unhashable type"),
        "Correct the type of the value{at}",
        "The message names the type that it has. Print the value, and follow it back: a record, a "
        "config entry or a function's result has another form than the code expects.",
    ),
    Hint(
        "find-file",
        (r"Is a directory: '(?P<path>[^']*)'",),
        "Name a file, not the folder {path}",
        "The call{at} opens one file. Add its name, and look for a variable that was empty.",
    ),
    Hint(
        _ID,
        ("^ValidationError", "^(?:Scanner|Parser|Constructor)Error"),
        "Correct the config that is read{at}",
        "The error's next lines name the field or the line, and what it should hold.",
    ),
    Hint(
        _ID,
        (r"(?i)\b(?:unknown|unsupported|unrecognized|not a valid|not supported)\b",
         "(?i)must be one of|should be one of", "^NotImplementedError"),
        "Choose a value that the code{at} supports",
        "The message names the one that it refused, and the code there lists those that it takes. "
        "Correct the argument, the config or the data, or add that case. If it is newer than the "
        "library, upgrade the library.",
    ),
    Hint(
        _ID,
        ("^RecursionError",),
        "End the recursion{at}",
        "The frames that repeat in the traceback show the cycle.",
    ),
)  # fmt: skip


def advice(case: Case) -> Advice:
    return _between_libraries(case) or first_of(HINTS, case) or _unknown(case)


def _raised_in(case: Case) -> str | None:
    """The installed package whose own code raised it."""
    stack = case.exception.stack if case.exception else ()
    outer = (frame for frame in reversed(stack) if frame.function != "__getattr__")
    frame = next(outer, None)
    found = frame and not frame.own and INSTALLED.search(frame.file)
    return found[1] if found else None


def _between_libraries(case: Case) -> Advice | None:
    """The user's line is innocent where one library calls another in a way that it doesn't know."""
    package = _raised_in(case)
    found = case.search(r"unexpected keyword argument '(\w+)'") or case.search(
        rf"'(?!(?:{_BUILT_IN}|NoneType|Namespace)')\w+' object has no attribute '(\w+)'"
    )
    # torch only passes on the arguments of the user's call.
    if not package or not found or package == "torch" or case.search(r"forward\(\) got"):
        return None
    steps = (
        f"{package} uses {found[1]}, which the other side doesn't have. Install the versions that "
        f"the project's requirements name, or upgrade {package} and the packages around it "
        f"together. If your own class or config is the other side, correct that."
    )
    return Advice((manual_fix("match-version", f"Install versions that suit {package}", steps),))


def _unknown(case: Case) -> Advice:
    stack = case.exception.stack if case.exception else ()
    source = one_line(stack[-1].shown_source, 120) if stack else ""
    if case.search("^AssertionError"):
        title = f"Find why `{source}` fails" if source.startswith("assert") else ""
        title = (title or "Find which condition fails") + case.at
        steps = f"Print the values that it tests, and follow them back to their option. {_DEBUGGER}"
    elif (package := _raised_in(case)) and stack[-1].function == "<module>":
        title = f"Repair the installation of {package}"
        steps = (
            "It failed while it was imported, before the script could use it. Run `pip check`, and "
            "reinstall it in the version that the project's requirements name."
        )
    elif package:
        title = f"Check what the call{case.at} passes to {package}"
        steps = (
            f"It was refused in {stack[-1].function}, at {stack[-1].place}. Compare the arguments "
            f"and the config with what the message asks for. {_DEBUGGER}"
        )
    elif source.startswith("raise"):
        title = f"Meet the condition that the script tests before it raises{case.at}"
        steps = f"The lines above it show which option or input it refuses. {_DEBUGGER}"
    elif stack:
        title = f"Check the values that {f'`{source}`' if source else 'the line'} uses{case.at}"
        steps = f"Compare them with what the message asks for. {_DEBUGGER}"
    else:
        title = "Get the whole traceback"
        steps = "The log doesn't show where it was raised. Keep each rank's standard error."
    return Advice((manual_fix(_ID, title, steps),))
