"""A launcher's command line, pasted after `ranktop run --`."""

from .line import Pasted, leading_variables, understand

__all__ = ["Pasted", "leading_variables", "understand"]
