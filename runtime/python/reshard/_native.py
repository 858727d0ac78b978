"""Loads the C++ runtime, which works only with the torch that it was built against."""

import torch

from reshard._errors import Error

__all__ = ["_C"]

_REBUILD = (
    "build reshard again in this environment, with "
    "`pip install --force-reinstall --no-deps --no-build-isolation --no-cache-dir` and its source"
)

try:
    from reshard import _C
except ImportError as error:
    raise Error(
        f"reshard's runtime does not load with torch {torch.__version__}; {_REBUILD} ({error})"
    ) from None

if torch.__version__.split(".")[:2] != _C.torch_version.split(".")[:2]:
    raise Error(
        f"reshard was built against torch {_C.torch_version}, but this is torch "
        f"{torch.__version__}; install that version, or {_REBUILD}"
    )
