import logging

import pytest

from meshwright_checkpoint import Store


@pytest.fixture
def warnings(caplog):
    """What has been logged as a warning so far."""
    return lambda: "\n".join(record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING)


@pytest.fixture
def round_trip():
    """Saves a state in a folder, restores it into a target, and gives that."""

    def save_and_restore(folder, state, target):
        Store(folder).save(3, state)
        assert Store(folder).restore(target) == 3
        return target

    return save_and_restore
