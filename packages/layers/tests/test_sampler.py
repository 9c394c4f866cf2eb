"""Continuous batching: the scheduler on a model that is a table, and the sampler against transformers."""

import logging
from functools import cache

import jax
import numpy as np
import pytest
import torch
from scipy.stats import chisquare

import meshwright as mw
import tiny
from choosing import slow
from meshwright_layers import Pretrained, generate
from meshwright_layers.generation import Request, in_order, sample, sizing, stop_tokens
from meshwright_layers.generation.sampling import Filters, _choose_and_measure, choose, noise_for
from meshwright_layers.generation.scheduler import CacheLayout, Scheduler, Shapes
from meshwright_layers.options import GenerateOptions

MODELS = {
    "llama": {},
    "gemma2": {"num_hidden_layers": 3},
    "gpt2": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


def related_prompts(rng, count, longest=40):
    """They begin with parts of three stems, and some are equal."""
    stems = rng.integers(4, 262, (3, longest))
    prompts = []
    for _ in range(count):
        shared = stems[rng.integers(3), : rng.integers(1, longest)].tolist()
        prompts.append(shared + rng.integers(4, 262, rng.integers(0, 7)).tolist())
    return [*prompts, *prompts[:2]]


def run_on_a_table(scheduler, layout, requests):
    """The cache holds each token itself, so what a row reads must be its own sequence. Returns the steps."""
    pool = np.full((layout.page_count, layout.page_size), -1)
    waiting, running, steps = list(requests), {}, []
    while waiting or running:
        for request in waiting[: layout.rows]:
            if (row := scheduler.admit(np.array(request[0]), request[1])) is not None:
                running[row] = list(request[0]), len(request[0]) + request[1]
                waiting.remove(request)
        steps.append(step := scheduler.next_step())
        assert step.counts.any()
        assert len(set(step.rows)) == len(step.rows)
        if step.copies:
            sources, destinations = np.array(step.copies).T
            pool[destinations] = pool[sources]
        for tokens, count, length, pages in zip(step.input_ids, step.counts, step.lengths, step.pages, strict=True):
            page, slot = np.divmod(length + np.arange(count), layout.page_size)
            pool[pages[page], slot] = tokens[:count]
        for place in scheduler.awaiting_tokens(step):
            row = step.rows[place]
            sequence, end = running[row]
            assert pool[step.pages[place]].ravel()[: len(sequence)].tolist() == sequence
            sequence.append(sum(sequence) % 251)
            if len(sequence) == end:
                scheduler.finish(row)
                del running[row]
            else:
                scheduler.append(row, sequence[-1])
    return steps


@pytest.mark.parametrize("seed", range(40))
def test_every_row_reads_its_own_tokens_whatever_is_shared_or_scarce(seed):
    rng = np.random.default_rng(seed)
    rows, page_size = int(rng.integers(1, 9)), int(rng.integers(1, 18))
    pages_of_a_row = -(-56 // page_size)
    layout = CacheLayout(rows, 56, 1 + int(pages_of_a_row * rng.uniform(1, rows)), page_size, shares_prefixes=True)
    compiled = {"prefill": ((min(rows, 3), 4), (1, 16)), "longest_prompt": 46} if seed % 2 else {}
    shapes = Shapes(tuple(sorted({1, rows})), token_budget=24, step_cost=int(rng.choice([2, 200])), **compiled)
    requests = [(prompt, int(rng.integers(1, 10))) for prompt in related_prompts(rng, 30)]
    steps = run_on_a_table(Scheduler(layout, shapes), layout, requests)
    assert max(step.input_ids.size for step in steps) <= 24
    if compiled:
        assert {step.input_ids.shape for step in steps} <= {(1, 1), (rows, 1), *compiled["prefill"]}


def test_a_common_prefix_is_computed_once_and_a_finished_row_goes_to_the_next_prompt():
    layout = CacheLayout(4, 200, page_count=60, page_size=16, shares_prefixes=True)
    requests = [([7] * 37 + [number] * 5, 100 if number == 100 else 3) for number in range(100, 120)]
    steps = run_on_a_table(Scheduler(layout, Shapes((1, 2, 4), 512, 16)), layout, requests)
    assert sum(step.counts.sum() for step in steps) == 37 + 20 * 5 + 99 + 19 * 2
    assert len(steps) < 100 + 20  # The short answers are done beside the long one.


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    folder = cache(lambda family: tiny.save(tmp_path_factory.mktemp(family), family, **MODELS[family]))
    return lambda family, framework, **settings: Pretrained(
        mw.Plan(framework=framework, model={"name": folder(family)}).replace(settings)
    )


PROMPTS = related_prompts(np.random.default_rng(0), 14)


@cache
def stock_answers(family, stop_token, **options):
    model = tiny.torch_model(family, **MODELS[family]).eval()
    options |= {"max_new_tokens": 9, "do_sample": False, "eos_token_id": stop_token, "pad_token_id": 0}
    return [tuple(model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()) for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("framework", "family", "settings"),
    [
        ("torch", "llama", {}),
        ("torch", "gemma2", {"cache": {"name": "paged", "page_size": 4}}),
        ("torch", "gemma2", {"cache.name": "sliding"}),
        ("torch", "gpt2", {"cache.name": "dense"}),
        ("torch", "lfm2", {}),
        ("jax", "gemma2", {"cache": {"name": "paged", "page_size": 4}}),
        ("jax", "lfm2", {}),
        slow("jax", "gemma2", {"cache.name": "sliding"}),
        slow("jax", "gpt2", {}),
    ],
    ids=str,
)
def test_more_prompts_than_rows_get_transformers_answers(opened, framework, family, settings, monkeypatch):
    monkeypatch.setattr(sizing, "_CPU", sizing._CPU._replace(token_budget=24))  # Prompts then come in chunks.
    pretrained = opened(family, framework, **settings)
    stop_token = stock_answers(family, None)[0][3]
    pretrained.tokenizer.eos_token = pretrained.tokenizer.convert_ids_to_tokens(stop_token)
    wanted = stock_answers(family, tuple(sorted(stop_tokens(pretrained))))
    assert len(set(map(len, wanted))) > 1
    assert [answer.tokens for answer in generate(pretrained, PROMPTS, max_new_tokens=9, batch_size=5)] == wanted


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_log_probs_are_those_of_transformers_and_of_the_loss(opened, framework):
    pretrained = opened("gemma2", framework)
    answers = generate(pretrained, PROMPTS[:3], max_new_tokens=7, temperature=0.7, top_k=20, log_probs=True)
    stock = tiny.torch_model("gemma2", **MODELS["gemma2"]).eval()
    for prompt, answer in zip(PROMPTS, answers, strict=False):
        logits = stock(torch.tensor([[*prompt, *answer.tokens[:-1]]])).logits[0, len(prompt) - 1 :].detach()
        wanted = torch.distributions.Categorical(logits=logits / 0.7)
        np.testing.assert_allclose(answer.log_probs, wanted.log_prob(torch.tensor(answer.tokens)), atol=2e-5)
        np.testing.assert_allclose(answer.entropies, wanted.entropy(), atol=2e-5)

    asarray = torch.asarray if framework == "torch" else jax.numpy.asarray
    targets = asarray([[-100] * (len(prompt) - 1) + list(answer.tokens)])
    losses = pretrained.model(asarray([[*prompt, *answer.tokens[:-1]]]), targets=targets, temperature=0.7)
    np.testing.assert_allclose(losses[0, len(prompt) - 1 :].tolist(), np.negative(answer.log_probs), atol=2e-5)


@pytest.mark.parametrize("framework", ["torch", slow("jax")])
def test_the_frequencies_of_two_tokens_pass_a_chi_squared_test(opened, framework):
    """The second token is decoded from pages that all the samples share."""
    prompt, count = PROMPTS[0], 6000
    options = GenerateOptions(max_new_tokens=2, temperature=0.6, ignore_eos=True, batch_size=500)
    requests = (Request(prompt, repeat) for repeat in range(count))
    deltas = sample(opened("llama", framework), requests, options, count=count, longest=len(prompt), group_size=count)
    observed = np.zeros((tiny.VOCAB, tiny.VOCAB))
    for answer in in_order(deltas):
        observed[answer.tokens] += 1

    def p_value(temperature):
        logits = tiny.torch_model("llama")(torch.tensor([[*prompt, token] for token in range(tiny.VOCAB)])).logits
        probabilities = (logits.detach().double() / temperature).softmax(-1).numpy()
        expected = count * probabilities[0, -2, :, None] * probabilities[:, -1]
        is_rare = expected < 5
        return chisquare(*([*cells[~is_rare], cells[is_rare].sum()] for cells in (observed, expected))).pvalue

    assert p_value(0.6) > 0.01
    assert p_value(0.63) < 0.01


def test_rounding_seldom_changes_a_draw_from_a_large_vocabulary():
    rng = np.random.default_rng(0)
    logits = 2 * rng.standard_normal((400, 50_001), np.float32)
    noise = np.stack([noise_for(rng, 50_001) for _ in logits])
    tokens = choose(Filters(), logits, noise)
    rounded = logits + 1e-4 * rng.standard_normal(logits.shape, np.float32)
    assert (tokens != choose(Filters(), rounded, noise)).sum() <= 1  # A cumulative distribution would change a dozen.
    # Under the softmax, normal logits have their variance as their mean.
    assert logits[np.arange(400), tokens].mean() == pytest.approx(4, abs=0.3)


@pytest.mark.parametrize("asarray", [torch.asarray, jax.numpy.asarray], ids=["torch", "jax"])
@pytest.mark.parametrize("filters", [Filters(0.8), Filters(0.8, top_k=9), Filters(0)], ids=str)
def test_a_device_draws_and_measures_as_the_host_does(asarray, filters):
    rng = np.random.default_rng(0)
    logits = 2 * rng.standard_normal((9, 700), np.float32)
    logits[:, 5] = -np.inf
    noise = np.stack([noise_for(rng, 700) for _ in logits])
    on_device = mw.namespace(asarray(logits)).fused(_choose_and_measure)(filters, asarray(logits), noise, None)
    for found, wanted in zip(on_device, _choose_and_measure(filters, logits, noise, None), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5, equal_nan=False)


def test_a_group_shares_its_prompts_pages_in_a_smaller_pool(opened):
    pretrained = opened("llama", "torch")
    options = GenerateOptions(max_new_tokens=5)
    alone, grouped = (
        sizing.choose_layout(pretrained.load(), pretrained, options, sizing.Demand(32, 200, size)) for size in (1, 8)
    )
    assert grouped.page_count < alone.page_count / 3
    requests = [([number] * (200 - number), 5) for number in range(4) for _ in range(8)]
    steps = run_on_a_table(Scheduler(grouped, Shapes((1, 32), 512, 16)), grouped, requests)
    assert sum(step.counts.sum() for step in steps) == pytest.approx(4 * 197.5 + 32 * 5, rel=0.01)
    assert max((step.counts > 0).sum() for step in steps) == 32


def test_a_repetition_penalty_is_transformers(opened):
    answers = generate(opened("llama", "torch"), PROMPTS, max_new_tokens=9, repetition_penalty=1.7, ignore_eos=True)
    assert [answer.tokens for answer in answers] == stock_answers("llama", None, repetition_penalty=1.7)
    assert stock_answers("llama", None, repetition_penalty=1.7) != stock_answers("llama", None)


@pytest.mark.parametrize("free_bytes", [1, 400_000])
def test_the_cache_fits_the_free_memory_and_prompts_are_read_as_they_are_needed(opened, monkeypatch, free_bytes):
    monkeypatch.setattr(sizing, "_free_bytes", lambda _: free_bytes)
    pretrained = opened("llama", "torch")
    options = GenerateOptions(max_new_tokens=9, ignore_eos=True)
    layout = sizing.choose_layout(pretrained.load(), pretrained, options, sizing.Demand(10**9, 46))
    config = pretrained.config
    page_bytes = 16 * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4
    assert layout.page_count * page_bytes <= max(free_bytes / 2, 5 * page_bytes)
    assert (layout.rows > 1) == (free_bytes > 1)

    endless = (Request(PROMPTS[number % len(PROMPTS)]) for number in range(10**9))
    answers = in_order(sample(pretrained, endless, options, count=10**9, longest=46))
    assert [next(answers).tokens for _ in PROMPTS] == stock_answers("llama", None)


def test_jax_compiles_a_few_shapes_once(opened, caplog):
    pretrained = opened("llama", "jax")
    pretrained.load()
    prompts = related_prompts(np.random.default_rng(1), 60)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        generate(pretrained, prompts, max_new_tokens=9, batch_size=16)
        first = [record.message.split()[1] for record in caplog.records if record.message.startswith("Compiling")]
        caplog.clear()
        generate(pretrained, prompts, max_new_tokens=9, batch_size=16)
    assert len(first) <= 6
    assert "Compiling" not in caplog.text
