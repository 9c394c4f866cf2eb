"""The oracle is onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import meshwright as mw
from meshwright_train import export_onnx


class TwoOutputs(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(70, 40)
        self.drop = torch.nn.Dropout()
        self.second = torch.nn.Linear(40, 33)

    def forward(self, x, shift):
        hidden = self.drop(self.first(x).tanh())
        return {"y": self.second(hidden) + shift, "hidden": hidden}


@pytest.mark.parametrize(
    ("quant", "onnx_dtype"),
    [
        (None, None),
        pytest.param({"name": "int8"}, "INT8", marks=pytest.mark.slow),
        ({"name": "int8", "block_size": 32}, "INT8"),
        ({"name": "fp8"}, "FLOAT8E4M3FN"),
        ({"name": "nf4"}, None),
    ],
)
def test_onnxruntime_gives_the_modules_outputs(tmp_path, quant, onnx_dtype):
    torch.manual_seed(0)
    model = mw.prepare(TwoOutputs(), mw.Plan(quant=quant, lora=quant and {"rank": 2}))
    for name, x in model.named_parameters():
        if "lora_B" in name:
            x.data.normal_()
    inputs = {"x": torch.randn(5, 70), "shift": torch.randn(33)}
    structure = str(model)
    file = export_onnx(model, inputs if quant else list(inputs.values()), tmp_path / "out")
    assert str(model) == structure
    assert model.drop.training

    exported = onnx.load(file)
    onnx.checker.check_model(exported, full_check=True)
    matrices = [tensor for tensor in exported.graph.initializer if np.prod(tensor.dims) > 1000]
    assert [onnx.TensorProto.DataType.Name(tensor.data_type) for tensor in matrices] == [onnx_dtype or "FLOAT"] * 2
    assert __file__.encode() not in file.read_bytes()

    tensors = [onnx.load_tensor(path) for path in sorted(tmp_path.glob("out/test_data_set_0/*"))]
    test_data = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in tensors}
    session = onnxruntime.InferenceSession(file)
    results = session.run(None, {name: test_data[name] for name in inputs})
    for output, actual, expected in zip(session.get_outputs(), results, model.eval()(**inputs).values(), strict=True):
        np.testing.assert_array_equal(test_data[output.name], expected.detach())
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-5)


def test_what_cannot_be_exported_leaves_nothing(tmp_path):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(mw.UsageError, match="cannot export this model"):
        export_onnx(Branching(), torch.ones(2), tmp_path / "out")
    assert not list(tmp_path.iterdir())
