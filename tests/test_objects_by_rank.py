"""An object whose plain state differs between processes comes back to each as it was."""

import pytest

import meshwright as mw
from loaders_by_rank import round_trip

pytestmark = pytest.mark.usefixtures("forked_workers")


@pytest.mark.slow
def test_each_process_resumes_its_own_loader(tmp_path):
    assert mw.launch(round_trip, mw.Plan(framework="torch", executor={"workers": 2}), tmp_path) == [0, 1]
