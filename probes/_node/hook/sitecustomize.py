"""Loads ranktop's hook, then the sitecustomize that this one hides.

Any Python that the job starts reads this file, so it is written for old ones too.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]

if sys.version_info[:2] >= (3, 8):  # noqa: UP036
    sys.path.insert(0, os.path.dirname(os.path.dirname(_here)))
    try:
        __import__("ranktop_node.entry").entry.install()
    except Exception:  # The job runs on; `hook-missing` tells the user.
        pass
    finally:
        del sys.path[0]

_ours = sys.modules.pop("sitecustomize", None)
try:
    __import__("sitecustomize")
except ImportError as _error:
    if "sitecustomize" not in str(_error):
        raise
finally:
    if _ours is not None:
        sys.modules.setdefault("sitecustomize", _ours)
