"""Checkpoints that GPTQModel and LLM Compressor wrote, against the weights that each reads back from its own.

It is not part of the default run: `nox -s families`. Each library gets an environment of its own, through uv.
"""

import os
import subprocess
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import meshwright as mw
import published
from meshwright.modules import linear_sites
from meshwright_layers import Pretrained

WRITERS = Path(__file__).parent / "workers/published_writers.py"
KEPT_AS = {
    ("gptqmodel", "gptq-4"): "int4-zp",
    ("gptqmodel", "gptq-4-order"): "int4-actorder",
    ("gptqmodel", "gptq-3"): "int4-zp",
    ("gptqmodel", "gptq-v2-2"): "int4-zp",
    ("gptqmodel", "gptq-8-and-4"): "int4-zp",
    ("gptqmodel", "awq"): "int4-zp",
    ("llmcompressor", "W4A16"): "int4-zp",
    ("llmcompressor", "W4A16_ASYM"): "int4-zp",
    ("llmcompressor", "W8A16"): "int8",
    ("llmcompressor", "FP8_BLOCK"): "fp8",
    ("llmcompressor", "FP8_DYNAMIC"): "fp8",
    ("llmcompressor", "NVFP4A16"): "nvfp4",
    ("llmcompressor", "MXFP4A16"): "mxfp4",
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    dense = published.save_dense(
        tmp_path_factory.mktemp("dense"), "llama", hidden_size=128, intermediate_size=256, head_dim=32
    )
    environment = {key: value for key, value in os.environ.items() if key not in ("UV_CONSTRAINT", "PYTHONPATH")}
    environment |= {"HF_HUB_OFFLINE": "1", "GPTQMODEL_CPU_WORKERS": "2"}  # It cannot start with one worker.

    @cache
    def by(library):
        out = tmp_path_factory.mktemp(library)
        packages = f"--with={library}", f"--with=torch=={torch.__version__.partition('+')[0]}"
        command = ["uv", "run", "--isolated", "--no-project", *packages, "python", WRITERS, library, dense, out]
        subprocess.run(command, check=True, cwd=out, env=environment)
        return out

    return by


@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize(("library", "case"), KEPT_AS)
def test_the_codes_are_kept_and_stand_for_the_weights_that_their_writer_reads(
    written, tmp_path, framework, library, case
):
    plan = mw.Plan(framework=framework, model={"name": written(library) / case}, precision={"name": "32-true"})
    pretrained = Pretrained(plan)
    quantizers = {site.layout.quantizer for site in linear_sites(pretrained.load())}
    assert {quantizer.name for quantizer in quantizers if quantizer} == {KEPT_AS[library, case]}

    pretrained.export_merged(tmp_path / "merged")
    found = published.read_by_transformers(tmp_path / "merged").state_dict()
    wanted = load_file(written(library) / f"{case}.safetensors")
    assert len(wanted) == 14
    for name, weight in wanted.items():
        assert torch.equal(found[name].to(weight.dtype), weight), name
