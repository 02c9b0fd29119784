"""A launcher's command line, pasted after `ranktop run --`."""

from .front_ends import Starter, find_starter
from .line import Pasted, leading_variables, understand

__all__ = ["Pasted", "Starter", "find_starter", "leading_variables", "understand"]
