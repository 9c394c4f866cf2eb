"""LoRA on text, for every image-text class of transformers that can be made tiny by rule.

It is not part of the default run: `nox -s families`. Its last line of output has the counts.
"""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

import meshwright as mw
import tiny
import tiny_wrappers
from meshwright_layers import Pretrained
from meshwright_layers.models.towers import TOWERS, Towers

INPUT_IDS, SEGMENT_IDS, _ = map(torch.asarray, tiny.packed_rows())
INPUT_IDS = 4 + INPUT_IDS % (tiny_wrappers.FIRST_IMAGE_ID - 4)


@pytest.fixture(scope="module")
def counts(request):
    """The families, by how far they got."""
    counts = {name: [] for name in ("listed", "made tiny", "trained", "packed", "with other keys", "refused")}
    yield counts
    with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        for name in ("refused", "with other keys"):
            print(f"\n{name}: {', '.join(counts[name])}")
        print(", ".join(f"{name} {len(families)}" for name, families in counts.items()))


def saved_tiny(family, folder):
    """Skips a family only where stock transformers cannot build, save, load and run the shrunken config."""
    try:
        with torch.device("meta"):
            size = transformers.AutoModelForImageTextToText.from_config(tiny_wrappers.config(family)).num_parameters()
        assert size < 3e7
        tiny_wrappers.torch_model(family).save_pretrained(folder)
        theirs = tiny_wrappers.stock(folder)
        is_causal_on_text(theirs)
        return theirs
    except Exception as error:
        pytest.skip(f"no tiny config of {family} found ({type(error).__name__})")


def text_logits(wrapper, towers, input_ids):
    """A few families take text only with its token types, or through their language model."""
    model = wrapper.get_submodule(towers.text_module or "")
    types = (
        {} if towers.text_types is None else {towers.text_types[0]: torch.full_like(input_ids, towers.text_types[1])}
    )
    return model(input_ids=input_ids, use_cache=False, **types).logits


@torch.no_grad()
def summed_loss(wrapper, towers, segment_ids):
    rows = zip(INPUT_IDS, segment_ids, strict=True)
    documents = [ids[segments == n] for ids, segments in rows for n in range(1, segments.max() + 1)]
    logits = torch.cat([text_logits(wrapper, towers, ids[None])[0, :-1] for ids in documents])
    return torch.nn.functional.cross_entropy(logits, torch.cat([ids[1:] for ids in documents]), reduction="sum").item()


def is_causal_on_text(wrapper):
    try:
        logits = [
            text_logits(wrapper, Towers(), ids) for ids in (INPUT_IDS, INPUT_IDS.index_fill(1, torch.tensor(39), 9))
        ]
    except (TypeError, ValueError, AttributeError):  # It misses an input.
        return False
    return torch.allclose(logits[0][:, :39], logits[1][:, :39], atol=1e-4)


def loads_its_own(model):
    """Whether peft takes back the tensors that it would save."""
    own = {key: torch.randn_like(x) for key, x in peft.get_peft_model_state_dict(model).items()}
    peft.set_peft_model_state_dict(model, dict(own))
    return all(torch.equal(x, own[key]) for key, x in peft.get_peft_model_state_dict(model).items())


@pytest.mark.parametrize("family", MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
def test_it_trains_on_text_and_opens_in_peft_or_is_refused_as_no_causal_model(family, tmp_path, counts):
    counts["listed"].append(family)
    theirs = saved_tiny(family, tmp_path / "in")
    counts["made tiny"].append(family)
    try:
        pretrained = Pretrained(
            mw.Plan(model={"name": tmp_path / "in"}, lora={"rank": 2}, precision={"name": "32-true"})
        )
        ours = pretrained.load()
    except mw.UsageError as error:
        if "causal language model" not in str(error):
            raise
        assert theirs.config.is_encoder_decoder or not is_causal_on_text(theirs)
        print(error)
        counts["refused"].append(family)
        return
    assert type(ours) is type(theirs)
    towers = TOWERS.get(ours) or Towers()
    assert not any(towers.holds(path) for path, _ in ours.named_parameters())

    segment_ids = torch.ones_like(SEGMENT_IDS) if pretrained.cannot_pack() else SEGMENT_IDS
    follows = (segment_ids.roll(-1, 1) == segment_ids) & (segment_ids != 0) & (torch.arange(40) < 39)
    targets = INPUT_IDS.roll(-1, 1).masked_fill(~follows, -100)
    call = {"input_ids": INPUT_IDS, "segment_ids": segment_ids, "targets": targets}
    optimizer = torch.optim.Adam([parameter for parameter in ours.parameters() if parameter.requires_grad], lr=0.1)
    before = ours.train()(**call).sum()
    assert before.item() == pytest.approx(summed_loss(theirs, towers, segment_ids), rel=1e-5)
    before.backward()
    optimizer.step()
    with torch.no_grad():
        after = ours.eval()(**call).sum().item()
    assert after != pytest.approx(before.item(), rel=1e-4)

    pretrained.save(tmp_path / "adapter")
    stored = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    again = peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter")
    assert summed_loss(again.get_base_model(), towers, segment_ids) == pytest.approx(after, rel=1e-5)
    if stored.keys() != peft.get_peft_model_state_dict(again).keys():
        assert not loads_its_own(again)
        reopened = Pretrained(mw.Plan(model={"name": tmp_path / "adapter"}, precision={"name": "32-true"})).load()
        assert reopened(**call).sum().item() == pytest.approx(after, rel=1e-5)
        counts["with other keys"].append(family)
    counts["trained"].append(family)
    if pretrained.cannot_pack() is None:
        counts["packed"].append(family)
