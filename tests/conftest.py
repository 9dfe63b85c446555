import logging

import pytest
from hypothesis import settings
from nodes import Nodes

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture
def nodes(tmp_path):
    """Starts real node processes, and ends whichever are left."""
    started = Nodes(tmp_path)
    yield started
    started.kill_all()


@pytest.fixture(autouse=True)
def logs_reach_caplog():
    """Running the command line in this process takes over dgrpo's logger."""
    yield
    logger = logging.getLogger("dgrpo")
    logger.handlers, logger.propagate = [], True
