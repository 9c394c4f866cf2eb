import json

import pytest
from click.testing import CliRunner

import tiny
from meshwright.cli import main


@pytest.fixture
def command():
    """Runs `meshwright` in this process. Keywords are plan settings, with __ for the dot."""

    def run(*arguments, status=0, **settings):
        flags = [flag for key, value in settings.items() for flag in ("--set", f"{key.replace('__', '.')}={value}")]
        result = CliRunner().invoke(main, [*map(str, arguments), *flags], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments and status == 0 else result

    return run


@pytest.fixture
def files(tmp_path):
    return tiny.write_rows(tmp_path / "train.jsonl", tiny.chats(40)), tiny.write_rows(
        tmp_path / "held-out.jsonl", tiny.chats(7, seed=1)
    )


@pytest.fixture(scope="module")
def forked_workers():
    """The local executor's workers are forked, and so start at once. test_workers.py has the real ones."""
    import forked

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("meshwright_cluster.LocalExecutor.launch", forked.launch)
        yield
