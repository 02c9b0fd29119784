"""`ranktop` alone: the picker, and then the command that was put together in it."""

from __future__ import annotations

from collections.abc import Callable

from ....launchers._config.settings import this_folder
from ....launchers._errors import UserError
from ..._picker.app import PickerApp
from ..._picker.last_choices import recall, remember, without_secrets
from ..._render.words import command_line


def pick(dispatch: Callable[[list[str]], int]) -> int:
    """A launch that is refused leads back to the picker, with all that was typed."""
    this_folder()  # Refuses a folder that is gone.
    choices, refusal = recall(), None
    while True:
        app = PickerApp(choices, refusal)
        arguments = app.run()
        remember(choices := app.choices)
        if not arguments:
            return app.return_code or 0
        print(f"$ {command_line(['ranktop', *without_secrets(arguments)])}", flush=True)
        try:
            return dispatch(arguments)
        except UserError as error:
            refusal = str(error)
