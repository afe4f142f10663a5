"""Type names shared by the whole package."""

from collections.abc import Mapping
from typing import Any, TypeAlias

# A NumPy array, or the box in which autograd wraps one while it differentiates.
# autograd has no type stubs, so nothing narrower would be true.
Array: TypeAlias = Any

# Arrays under the names that PyTorch's state_dict() gives them.
Params: TypeAlias = Mapping[str, Array]
