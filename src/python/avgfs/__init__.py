"""The weighted average of ML checkpoints, computed as it is read.

with avgfs.open("run", last=5, weights="ema:0.9") as view:
    view.load_into(model)
"""

from ._errors import Error, Refused, UsageError
from ._loading import Unmatched
from ._slices import Slice
from ._view import View, open
from .search.api import sweep
from .search.ranking import Ranking, Result

__all__ = ["Error", "Ranking", "Refused", "Result", "Slice", "Unmatched", "UsageError", "View", "open", "sweep"]
