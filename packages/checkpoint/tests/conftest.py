import logging

import pytest


@pytest.fixture
def warnings(caplog):
    """What has been logged as a warning so far."""
    return lambda: "\n".join(record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING)
