"""Runs the cases of nnx_on_meshes.py in a process of their own, since JAX fixes its devices once."""

import json
import os
import subprocess
import sys

import pytest

import nnx_on_meshes


@pytest.fixture(scope="module")
def failures():
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, nnx_on_meshes.__file__], env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


@pytest.mark.parametrize("case", [name for name in vars(nnx_on_meshes) if name.startswith("case_")])
def test_case(failures, case):
    assert failures[case] is None, failures[case]
