"""A launcher's command line, pasted after `ranktop run --`."""

from .line import Pasted, understand

__all__ = ["Pasted", "understand"]
