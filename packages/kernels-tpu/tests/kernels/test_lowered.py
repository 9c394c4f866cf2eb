"""JAX lowers the kernels to Mosaic without libtpu. That finds illegal blocks and operations, but not a full VMEM."""

import jax
import pytest

from meshwright.kernels.comparison import skipping_first_use_checks
from meshwright_kernels_tpu.bench.jax.programs import Sizes, programs
from meshwright_kernels_tpu.support import OPS

KINDS = ["TPU v4", "TPU v5 lite", "TPU v5p", "TPU v6 lite"]
PROGRAMS = [each for op in OPS for each in programs(op, Sizes(), "bfloat16") if each.kernel == "pallas"]


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("index", range(len(PROGRAMS)), ids=[each.name for each in PROGRAMS])
def test_each_lowers_at_real_sizes(index):
    platform = ["tpu"] if jax.__version_info__ > (0, 10, 0) else []
    program = PROGRAMS[index]
    device = jax.sharding.AbstractDevice(KINDS[index % 4], 1, *platform)
    shapes = jax.eval_shape(program.arrays)
    with (
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((1,), ("chip",), abstract_device=device)),
        skipping_first_use_checks(),
    ):
        text = program.function("pallas").trace(shapes).lower(lowering_platforms=("tpu",)).as_text()
    assert "tpu_custom_call" in text
    assert f"meshwright_{program.op}" in text
