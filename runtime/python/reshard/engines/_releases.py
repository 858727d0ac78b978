"""One clear message for an adapter whose package is missing, or lacks what it needs."""

import importlib
import importlib.metadata
import importlib.util
from typing import Any

from reshard._errors import Error


class UnsupportedError(Error, ImportError):
    """Also an ImportError, for code that tries whether an adapter can be used."""


def require(package: str, tested: str, *needs: str) -> list[Any]:
    """Returns each of `needs`, which are written as `module:name` or `module:Class.method`."""
    advice = f"it is tested with {package} {tested}, so run pip install {package}=={tested}"
    if importlib.util.find_spec(package) is None:
        raise UnsupportedError(f"reshard's adapter needs {package}, which is missing; {advice}")
    found = []
    for need in needs:
        module, _, path = need.partition(":")
        try:
            value = importlib.import_module(module)
            for name in filter(None, path.split(".")):
                value = getattr(value, name)
        except (ImportError, AttributeError) as error:
            raise UnsupportedError(
                f"reshard's adapter needs {need.replace(':', '.')}, which {_release(package)} "
                f"does not give ({error}); {advice}"
            ) from None
        found.append(value)
    return found


def _release(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"this {package}"
