import os
from multiprocessing import forkserver
from unittest import mock

import launcher  # noqa: F401
import pytest


@pytest.fixture(scope="session", autouse=True)
def interpreted_triton():
    """Ranks are forked from a process that may import Triton, which reads this only then."""
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        forkserver.ensure_running()
