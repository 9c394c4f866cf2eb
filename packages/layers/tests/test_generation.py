"""Generation, against transformers' on the same checkpoint."""

import logging
from functools import cache

import jax
import numpy as np
import pytest
import torch
import transformers

import meshwright as mw
import tiny
from decoding import ByHand
from meshwright_layers import Pretrained, generate, stream
from meshwright_layers.generation import collected
from meshwright_layers.generation.sampling import Filters, choose, noise_for, weights
from meshwright_layers.generation.texts import TextStream, encode
from meshwright_layers.options import GenerateOptions
from parts import FRAMEWORKS

both = pytest.mark.parametrize("framework", FRAMEWORKS)
PROMPTS = [np.random.default_rng(n).integers(4, 262, n).tolist() for n in (3, 19, 1, 9)]
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}, "max_position_embeddings": 17}
MODELS = {
    "llama": {},
    "gpt2": {},
    "gemma2": {"num_hidden_layers": 3},
    "mixtral": {"sliding_window": 6},
    "qwen3": DYNAMIC,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "bloom": {},
    "mamba": {},
}


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    folder = cache(lambda family: tiny.save(tmp_path_factory.mktemp(family), family, **MODELS[family]))
    return lambda family, framework, **settings: Pretrained(
        mw.Plan(framework=framework, model={"name": folder(family)}).replace(settings)
    )


@cache
def stock_tokens(family):
    options = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    answers = []
    for prompt in PROMPTS:
        model = tiny.torch_model(family, **MODELS[family]).eval()  # A new one, since dynamic RoPE has a state.
        ids = torch.tensor([prompt])
        output = model.generate(ids, attention_mask=ids > 0, **options)
        answers.append(tuple(output[0, -12:].tolist()))
    return answers


@pytest.mark.parametrize(
    ("framework", "family", "settings"),
    [
        *(("torch", family, {}) for family in MODELS),
        *(("jax", family, {}) for family in list(MODELS)[:5]),
        *((framework, "gemma2", {"cache": {"name": "paged", "page_size": 4}}) for framework in FRAMEWORKS),
        (
            "torch",
            "mixtral",
            {"cache.name": "dense", "kernels.decode_attention": "reference", "generate.batch_size": 3},
        ),
        ("torch", "llama", {"kernels.swap": False}),
    ],
)
@pytest.mark.filterwarnings("error:.*is deprecated and will be removed in version:FutureWarning")
def test_a_batch_of_unequal_prompts_gives_transformers_tokens(opened, framework, family, settings):
    answers = generate(opened(family, framework, **settings), PROMPTS, max_new_tokens=12, ignore_eos=True)
    assert [answer.tokens for answer in answers] == stock_tokens(family)


def test_a_sliding_cache_gives_a_model_its_window(opened):
    answers = generate(opened("llama", "torch", cache={"name": "sliding", "window": 6}), PROMPTS[1], max_new_tokens=9)
    stock = tiny.torch_model("mistral", tie_word_embeddings=True).eval()
    stock.load_state_dict(tiny.torch_model("llama").state_dict())
    assert list(answers[0].tokens) == stock.generate(torch.tensor(PROMPTS[1:2]), max_new_tokens=9)[0, 19:].tolist()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("gpt2", {"lora.rank": 2}),
        ("gemma2", {"cache": {"name": "paged", "page_size": 4}}),
        ("llama", {"cache": {"name": "sliding", "window": 6}}),
    ],
)
def test_torch_replays_its_steps_and_gives_the_same_logits(opened, family, settings):
    # The portable kernel's shapes follow the lengths, so it cannot be replayed.
    pretrained = opened(family, "torch", **settings, **{"kernels.decode_attention": "reference"})
    calls = []
    table = pretrained.load().get_input_embeddings()

    def counting_forward(ids):
        calls.append(ids)
        return type(table).forward(table, ids)

    table.forward = counting_forward

    def logits():
        decoding = ByHand(pretrained, 2, 30)
        rng = np.random.default_rng(0)
        decoding.feed(rng.integers(4, 262, (2, 3)), np.array([3, 2]))
        steps = np.array([[1, 1]] * 5 + [[0, 1]] * 3 + [[1, 1]] * 5)
        return np.concatenate([decoding.feed(rng.integers(4, 262, (2, 1)), counts)[counts > 0] for counts in steps])

    replayed = logits()
    assert len(calls) == 1 + 3
    table.register_forward_hook(lambda *_: None)
    np.testing.assert_array_equal(replayed, logits())
    assert len(calls) == 4 + 14


def test_jax_compiles_the_prompts_once_and_all_steps_once(opened, caplog):
    pretrained = opened("llama", "jax")
    pretrained.load()
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for prompts in (PROMPTS[:2], PROMPTS[1:3]):
            answers = generate(pretrained, prompts, max_new_tokens=70, ignore_eos=True)
            assert [len(answer.tokens) for answer in answers] == [70, 70]
    compiled = [record.message.split()[1] for record in caplog.records if record.message.startswith("Compiling")]
    assert compiled == ["jit(_new_caches)", "jit(decode)", "jit(decode)"]


def test_a_seed_gives_the_same_draws_in_any_framework_and_batch(opened):
    options = {"max_new_tokens": 12, "temperature": 0.9, "top_k": 40, "top_p": 0.95, "ignore_eos": True}
    pretrained = opened("llama", "torch")
    together = generate(pretrained, [*PROMPTS, PROMPTS[0]], **options)
    assert together[:4] == generate(opened("llama", "jax"), PROMPTS, **options)
    alone = generate(pretrained, PROMPTS[1], **options)
    assert alone == together[1:2]
    assert alone != generate(opened("llama", "torch", seed=1), PROMPTS[1], **options)
    assert together[0] != together[4]


@pytest.mark.parametrize("seed", range(9))
def test_sampling_keeps_what_transformers_keeps(seed):
    asarray = (np.asarray, torch.asarray, jax.numpy.asarray)[seed % 3]
    rng = np.random.default_rng(seed)
    logits = 3 * rng.standard_normal(200, np.float32)
    temperature, top_p = rng.uniform(0.2, 1, 2)
    filters = Filters(2 * float(temperature), int(rng.integers(1, 300)), float(top_p), min_p=0.02)
    scores = torch.asarray(logits)[None] / filters.temperature
    scores = transformers.TopPLogitsWarper(top_p)(None, transformers.TopKLogitsWarper(filters.top_k)(None, scores))
    wanted = transformers.MinPLogitsWarper(0.02)(None, scores).softmax(-1)[0].numpy()
    found = np.asarray(weights(asarray(logits[None]), filters))[0]
    np.testing.assert_allclose(found / found.sum(), wanted, atol=1e-6)
    rows = asarray(np.tile(logits, (2000, 1)))
    draws = np.stack([noise_for(rng, 200) for _ in range(2000)])
    counts = np.bincount(np.asarray(mw.namespace(rows).fused(choose)(filters, rows, draws)), minlength=200)
    np.testing.assert_allclose(counts / 2000, wanted, atol=0.04)
    assert not counts[wanted == 0].any()


def test_a_stream_ends_at_a_stop_token_the_length_or_the_context(opened):
    pretrained = opened("gpt2", "torch")
    wanted = stock_tokens("gpt2")
    pretrained.load().train()
    stop = wanted[0][2]
    pretrained.tokenizer.eos_token = pretrained.tokenizer.convert_ids_to_tokens(stop)
    prompts = [PROMPTS[0], [5] * 253, PROMPTS[1]]
    deltas = list(stream(pretrained, prompts, max_new_tokens=4))
    answers = generate(pretrained, prompts, max_new_tokens=4)
    assert collected(iter(deltas)) == answers
    count = wanted[0].index(stop) + 1
    endings = [(answer.finish, len(answer.tokens)) for answer in answers]
    assert endings == [("stop", count), ("context", 3), ("length", 4)]
    assert answers[0].text == pretrained.tokenizer.decode(wanted[0][: count - 1])
    assert answers[2].text == pretrained.tokenizer.decode(wanted[1][:4])
    assert pretrained.model.training


def test_streamed_text_never_splits_a_character():
    tokenizer = tiny.tokenizer()
    text = "ab naïve 日本語 🙂🙂 x."
    streamed = TextStream(tokenizer, tokenizer("語語")["input_ids"])
    pieces = [streamed.add(token) for token in tokenizer(text)["input_ids"]]
    assert ("".join(pieces), streamed.rest(), pieces.count("🙂")) == (text, "", 2)


def test_prompts_are_rendered_as_training_renders_them():
    def text(prompt, tokenizer=None, template=None, **options):
        tokenizer = tokenizer or tiny.tokenizer(adds_bos=True)
        return tokenizer.decode(encode(tokenizer, prompt, GenerateOptions(**options), template))

    assert text("hi", system="be") == "<start>system\nbe<end>\n<start>user\nhi<end>\n<start>assistant\n"
    assert text([{"role": "user", "content": "hi"}, {"role": "assistant", "content": "he"}]).endswith("assistant\nhe")
    assert text("hi", chat=False) == text("<s>hi", tiny.tokenizer(None, adds_bos=True)) == "<s>hi"
    assert text("", tiny.tokenizer(None)) == "<s>"
    assert text("{{ 1 }}", template="{{ messages[0].content }}!") == "{{ 1 }}!"
    with pytest.raises(mw.UsageError, match="no chat template"):
        text("hi", tiny.tokenizer(None), system="be")


@pytest.mark.parametrize(
    ("family", "plan", "prompts", "settings", "words"),
    [
        (
            "llama",
            {},
            ["a", [5] * 256],
            {},
            r"Prompt 2 has 256 tokens.*context of 256\. Shorten it, or raise model.context",
        ),
        ("gpt2", {}, "x" * 1200, {"chat": False}, r"Prompt 1 has 1,200 tokens.*context of 256\. Shorten it\.$"),
        ("llama", {}, [], {}, "no prompt"),
        ("llama", {}, [{"content": "a"}], {}, "with a role each"),
        ("llama", {}, {"role": "user", "content": "a"}, {}, "a list of messages"),
        ("llama", {}, [900], {}, "267 embeddings"),
        ("llama", {}, "a", {"temperature": 0, "top_k": 3}, "is greedy"),
        ("llama", {}, "a", {"top_q": 3}, "no key generate.top_q"),
        ("llama", {"cache.name": "sliding"}, "a", {}, "needs a window"),
        ("lfm2", {"cache.name": "paged"}, "a", {}, "cache.name would do nothing.*state beside"),
    ],
)
def test_mistakes_are_refused_before_the_weights_are_read(opened, family, plan, prompts, settings, words):
    pretrained = opened(family, "torch", **plan)
    with pytest.raises(mw.UsageError, match=words):
        stream(pretrained, prompts, **settings)
    assert not pretrained.is_loaded
