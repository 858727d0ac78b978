"""The adapter for SGLang. Every SGLang process imports this file, so it imports nothing more."""

TESTED = "1.0.1"
HANDLER = "reshard"


def register() -> None:
    """Adds the handler to SGLang, where it does nothing until a request names it."""
    from reshard.engines._releases import UnsupportedError
    from reshard.engines.sglang import _handler

    try:
        _handler.install()
    except UnsupportedError:  # A trainer that tries to connect says so.
        return
