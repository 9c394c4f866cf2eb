"""From a file to its loss mask. Each test decodes the trained tokens and compares them with the file."""

import itertools
import re

import numpy as np
import pytest
import transformers

import meshwright as mw
import tiny
from data_files import dataset_of, marked

TURN = "'<start>' + m['role'] + '\n' + m['content'] + '<end>\n'"
PROMPT = "{% if add_generation_prompt %}{{ '<start>assistant\n' }}{% endif %}"
CALL = {"id": "1", "type": "function", "function": {"name": "price", "arguments": '{"of": "tea"}'}}


def chat(*contents, **more):
    roles = itertools.cycle(["user", "assistant"])
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)], **more}


@pytest.fixture
def labelled(tmp_path):
    """Each document as text, with its trained tokens in brackets."""

    def run(*examples, template=None, tokenizer=None, seq_len=400, **options):
        tokenizer = tokenizer or tiny.tokenizer()
        file = tiny.write_rows(tmp_path / "d.jsonl", examples)
        run.dataset = dataset_of(file, tokenizer=tokenizer, template=template, seq_len=seq_len, **options)
        return marked(run.dataset, tokenizer)

    return run


def test_every_assistant_turn_is_trained_with_its_end_and_nothing_else(labelled):
    assert labelled(chat("hi", "hi", "assistant", " é ", "last")) == [
        "<start>user\nhi<end>\n<start>assistant\n[hi<end>]\n"
        "<start>user\nassistant<end>\n<start>assistant\n[ é <end>]\n<start>user\nlast<end>\n"
    ]


def test_weights_content_lists_capitals_and_conversational_completions(labelled):
    example = chat("a", "b", "c", [{"type": "text", "text": "d"}, {"type": "text", "text": "e"}])
    example["messages"][3]["role"] = "Assistant"
    split = {"prompt": example["messages"][:3], "completion": example["messages"][3:]}
    weighted = {"messages": [message | {"weight": int(i == 3)} for i, message in enumerate(example["messages"])]}
    assert [re.findall(r"\[.*?\]", text) for text in labelled(split, weighted)] == [["[de<end>]"]] * 2


def test_one_bos_even_when_both_add_it(labelled):
    texts = labelled(
        chat("a", "b"),
        {"text": "<s>hi</s>"},
        {"text": "hi"},
        template="{{ bos_token }}" + tiny.TEMPLATE,
        tokenizer=tiny.tokenizer(adds_bos=True),
    )
    assert texts == ["<s><start>user\na<end>\n<start>assistant\n[b<end>]\n", "<s>[hi</s>]", "<s>[hi</s>]"]


@pytest.mark.parametrize(
    ("prompt", "completion", "wanted"),
    [
        ("q: a", "b c", "q: a[b c</s>]"),
        ("q: ", "x", "q: [x</s>]"),
        ("q: ", "y", "q: [y</s>]"),
        ("q:", " y", "q:[ y</s>]"),
    ],
)
def test_no_token_reaches_across_the_prompts_end_since_none_can_at_inference(labelled, prompt, completion, wanted):
    assert labelled({"prompt": prompt, "completion": completion}, chat=False) == [wanted]


def test_a_tokenizer_without_offsets(labelled):
    assert labelled({"prompt": "q: ", "completion": "yes"}, tokenizer=transformers.ByT5Tokenizer()) == ["q: [yes</s>]"]


def test_a_turn_that_the_template_rewrites_later_is_trained_as_it_was_produced(labelled):
    forgetful = "m['content'] if loop.last else m['content'].split('</think>')[-1]"
    template = (
        "{% for m in messages %}{{ '<start>' + m['role'] + '\n' + ("
        + forgetful
        + ") + '<end>\n' }}{% endfor %}"
        + PROMPT
    )
    assert labelled(chat("a", "hm</think>b", "c", "so</think>d"), template=template) == [
        "<start>user\na<end>\n<start>assistant\n[hm</think>b<end>]\n",
        "<start>user\na<end>\n<start>assistant\nb<end>\n<start>user\nc<end>\n<start>assistant\n[so</think>d<end>]\n",
    ]


@pytest.mark.parametrize(
    ("template", "wanted"),
    [
        (  # No generation prompt.
            "{% for m in messages %}{{ 'Q' + m['content'] + '/Q ' if m['role'] == 'user' "
            "else m['content'] + eos_token }}{% endfor %}",
            "Qa/Q [b</s>]Qc/Q [d</s>]",
        ),
        (  # EOS after the last turn only.
            "{% for m in messages %}{{ m['content'] + '<end> ' }}{% endfor %}"
            "{{ '' if add_generation_prompt else eos_token }}",
            "a<end> [b<end>] c<end> [d<end>] </s>",
        ),
        (  # The same, with nothing between the two.
            "{% for m in messages %}{{ m['content'] + '<end>' }}{% endfor %}"
            "{{ '' if add_generation_prompt else eos_token }}",
            "a<end>[b<end>]c<end>[d<end>]</s>",
        ),
        (  # A generation prompt that is always there.
            "{% for m in messages %}{{ '<start>' + m['role'][0] + m['content'] + '<end>' }}{% endfor %}<start>A",
            "<start>ua<end><start>A[b<end>]<start>A|<start>ua<end><start>ab<end><start>uc<end><start>A[d<end>]<start>A",
        ),
        (  # No token ends a reply, so EOS does.
            "{% for m in messages %}{{ m['role'][0] + ': ' + m['content'] + ';' }}{% endfor %}",
            "u: a;[a: b</s>]|u: a;a: b;u: c;[a: d</s>]",
        ),
    ],
)
def test_other_shapes_of_template(labelled, template, wanted):
    assert labelled(chat("a", "b", "c", "d"), template=template) == wanted.split("|")


def test_todays_date_does_not_reach_the_tokens(labelled):
    template = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}" + tiny.TEMPLATE
    assert labelled(chat("a", "b"), template=template)[0].startswith("01 Jan 2025<start>user")


def test_tool_calls_are_trained_if_the_template_renders_them(labelled):
    example = chat("tea?", tools=[{"type": "function", "function": {"name": "price"}}])
    example["messages"].append({"role": "assistant", "tool_calls": [CALL]})
    with pytest.raises(mw.UsageError, match=r"line 1: the chat template drops the name of the tool call in message 2"):
        labelled(example)
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    template = "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}" + calls + "<end>{% endfor %}" + PROMPT
    with pytest.raises(mw.UsageError, match="drops the name of one of the row's tools"):
        labelled(example, template=template)
    assert labelled(example, template="{{ tools[0].function.name }}" + template)[0].endswith(
        'assistant\n[price{"of": "tea"}<end>]'
    )


def test_a_template_that_drops_a_message_is_refused_even_if_its_text_recurs(labelled):
    example = {"messages": [{"role": "system", "content": "a"}, *chat("a", "a")["messages"]]}
    with pytest.raises(mw.UsageError, match=r"drops the content of message 1 \(system\)"):
        labelled(example, template="{% for m in messages if m['role'] != 'system' %}{{ " + TURN + " }}{% endfor %}")


def test_a_template_that_drops_part_of_a_reply_or_a_list_is_refused(labelled):
    template = tiny.TEMPLATE.replace("m['content']", "m['content'].split('</think>')[-1]")
    with pytest.raises(mw.UsageError, match="drops a part of message 2"):
        labelled(chat("a", "<think>why</think>b"), template=template)
    example = chat("a", "")
    example["messages"][1]["function_calls"] = [{"name": "price"}]
    with pytest.raises(mw.UsageError, match="drops the function_calls of message 2"):
        labelled(example)


def test_a_model_without_a_template_says_so(labelled):
    with pytest.raises(mw.UsageError, match=r"no chat template\. Set data\.chat_template"):
        labelled(chat("a", "b"), tokenizer=tiny.tokenizer(None))


def test_text_is_split_while_completions_are_truncated_or_dropped_and_counted(labelled):
    examples = (
        {"text": "0123456789"},
        {"prompt": "12", "completion": "3456"},
        {"prompt": "1234", "completion": "5"},
        {"text": ""},
    )
    assert labelled(*examples, seq_len=4, chat=False) == ["0[123]", "4[567]", "8[9</s>]", "12[34]"]
    (tally,) = labelled.dataset.tallies
    assert (tally.records, tally.cut, tally.cut_tokens, tally.dropped) == (3, 1, 3, 1)
    assert [place[-1] for place in tally.first_cut] == ["2"]
    assert [place[-1] for place in tally.first_dropped] == ["3"]


def test_a_token_that_the_model_lacks_is_refused(tmp_path):
    with pytest.raises(mw.UsageError, match="with its 50 embeddings"):
        dataset_of(tiny.write_rows(tmp_path / "d.jsonl", [{"text": "z"}]), vocab=50)


@pytest.mark.parametrize("seed", range(10))
def test_random_chats_train_exactly_their_replies(labelled, seed):
    rng = np.random.default_rng(seed)
    parts = ["a", "b", " x", " ", "\n", "é", "🙂", "assistant", "user\n"]
    contents = ["".join(rng.choice(parts, rng.integers(0, 6))) + "z" for _ in range(2 * rng.integers(1, 4))]
    assert re.findall(r"\[(.*?)<end>\]", labelled(chat(*contents))[0], re.DOTALL) == contents[1::2]
