"""The chat templates that trl ships, against the prompts that transformers makes of them for inference."""

import copy
import json
import re
from datetime import datetime
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

import jinja2
import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.utils import chat_template_utils

import meshwright as mw
from meshwright_train.finetune.data.columns import Columns
from meshwright_train.finetune.data.documents import Encoder
from meshwright_train.finetune.data.parsers import records_of
from meshwright_train.finetune.data.records import Example, Notes, Place
from meshwright_train.finetune.data.templates import read_template

# trl is not imported, which would take seconds.
FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
MODELS = [name for name in NAMES if not re.search(r"_training|_v\d+$", name)]
CALLS_NEED_NULL = ("deepseek_r1_distill", "deepseek_r1_distill_v2", "deepseekv3_v3")
TAG = re.compile(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|</?(?:think|assistant)>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]")


def user(text):
    return {"role": "user", "content": text}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


PARAMETERS = {"type": "object", "properties": {"of": {"type": "string", "description": "A ware"}}, "required": ["of"]}
TOOL = {"type": "function", "function": {"name": "price", "description": "Looks up costs", "parameters": PARAMETERS}}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "price", "arguments": {"of": "oolong"}}}
RESULT = {"role": "tool", "name": "price", "tool_call_id": "abcdefghi", "content": "seven"}
CALLING = [user("apple"), reply("", tool_calls=[CALL]), RESULT, reply("42")]
CHATS = {
    "one turn": {"messages": [user("apple"), reply("42")]},
    "several": {"messages": [user("apple"), reply("42"), user("pear"), reply("none"), user("stone"), reply("17")]},
    "system": {
        "messages": [{"role": "system", "content": "Tersely"}, user("apple"), reply("42"), user("pear"), reply("17")]
    },
    "tools": {"messages": CALLING, "tools": [TOOL]},
    "calls": {"messages": CALLING},
    "reasoning": {
        "messages": [
            *(user("apple"), reply("42", reasoning_content="pondering")),
            *(user("pear"), reply("17", reasoning_content="musing")),
        ],
        "chat_template_kwargs": {"enable_thinking": True},
    },
}


@cache
def tokenizer_for(name, *, sentencepiece=False):
    """Its tokens reach across the join of a prompt and a reply wherever they can, but never from a space to a digit."""
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    if sentencepiece:
        letters, merges = ["▁", "\n", *map(chr, range(33, 127))], [("▁", "n")]
    else:
        letters, merges = sorted(pre_tokenizers.ByteLevel.alphabet()), [("Ċ", "Ċ"), ("Ċ", "4"), ("Ġ", "n"), (":", "Ġ")]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate([*letters, *map("".join, merges)])}, merges))
    if sentencepiece:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        core.decoder = decoders.Replace("▁", " ")
    else:
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", *sorted(set(TAG.findall(template)))])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def trained_turns(tokenizer, row):
    """The tokens before each trained reply, the reply's text, and the tokens that are said to end replies."""
    records = list(records_of(Example(Place("row"), copy.deepcopy(row)), Columns({}), Notes()))
    (encoded,) = Encoder(tokenizer, None, len(tokenizer)).encode(records, Notes())
    turns = [
        (document.tokens[:start].tolist(), document.tokens[start:end].tolist())
        for document in encoded.documents
        for start, end in np.flatnonzero(np.diff(document.loss_mask, prepend=False, append=False)).reshape(-1, 2)
    ]
    assert {ids[-1] for _, ids in turns} == encoded.prompting.end_tokens
    return [(before, tokenizer.decode(ids)) for before, ids in turns]


def stock(name, tokenizer, row, end, *, prompt):
    """transformers' own text, for messages in the shape that the model's card asks for."""
    messages = copy.deepcopy(row["messages"][:end])
    takes_text = "tojson" not in tokenizer.chat_template
    for message in messages:
        if name.startswith(("idefics", "llava", "smolvlm")):
            message["content"] = [{"type": "text", "text": message["content"]}]
        if name.startswith(("deepseekv3", "deepseek_r1")) and "tool_calls" in message and takes_text:
            message["tool_calls"][0]["function"]["arguments"] = json.dumps(CALL["function"]["arguments"])
    if name.removesuffix("_training") in CALLS_NEED_NULL:
        for message in messages:
            if "tool_calls" in message:
                message["content"] = None
        if not name.endswith("_training"):  # transformers would remove the None, so Jinja itself renders these.
            template = jinja2.Template(tokenizer.chat_template)
            return template.render(messages=messages, add_generation_prompt=prompt, **tokenizer.special_tokens_map)
    return tokenizer.apply_chat_template(
        messages,
        tools=row.get("tools"),
        add_generation_prompt=prompt,
        tokenize=False,
        **row.get("chat_template_kwargs", {}),
    )


def outcome(name, row):
    """Checks one chat. A refusal must have a cause that transformers shows too."""
    tokenizer = tokenizer_for(name)
    replies = [index for index, message in enumerate(row["messages"]) if message["role"] == "assistant"]

    def stock_texts():
        prompts = [stock(name, tokenizer, row, index, prompt=True) for index in replies]
        return prompts, [stock(name, tokenizer, row, index + 1, prompt=False) for index in replies]

    try:
        turns = trained_turns(tokenizer, row)
    except mw.UsageError as error:
        refusal = str(error)
    else:
        for index, prompt, (before, text) in zip(replies, stock_texts()[0], turns, strict=True):
            message = row["messages"][index]
            assert before == tokenizer(prompt, add_special_tokens=False)["input_ids"]
            said = [message["content"] or "oolong", *filter(None, [message.get("reasoning_content")])]
            assert [text.count(words) for words in said] == [1] * len(said)
            assert not re.search("apple|pear|stone|seven|Tersely", text)
            assert text.endswith(tuple(tokenizer.get_added_vocab()))
        return "exact"
    if "template fails" in refusal:
        with pytest.raises(Exception, match=re.escape(re.search(r"\(\w+: (.{1,20})", refusal)[1])):
            stock_texts()
        return "raises"
    prompts, wholes = stock_texts()
    if "turns thinking off" in refusal:
        assert prompts[0].rstrip().endswith(("</think>", "<channel|>"))
        return "thinking is off"
    causes = {"tool call": "oolong", "row's tools": "Looks up costs", "(system)": "Tersely", "(tool)": "seven"}
    causes |= {"reasoning_content": "pondering"}
    (words,) = (words for cause, words in causes.items() if cause in refusal)
    assert words not in "".join(prompts + wholes)
    return "drops"


@pytest.mark.parametrize("name", [pytest.param(x, marks=[] if x in MODELS else pytest.mark.slow) for x in NAMES])
def test_a_reply_follows_the_prompt_of_inference_or_is_refused_with_its_cause(name, record_property, monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: datetime(2025, 1, 1)))
    found = {kind: outcome(name, row) for kind, row in CHATS.items()}
    record_property("outcomes", json.dumps(found))
    assert found["one turn"] == found["several"] == "exact"


THOUGHT = {"messages": [user("apple"), reply("<think>\nwhy\n</think>\n\n42")]}
FIELD = {"messages": [user("apple"), reply("42", reasoning_content="why")]}
PLAIN, CALLS = CHATS["one turn"], CHATS["calls"]
DEEPSEEK_END = "<｜end▁of▁sentence｜>"
DEEPSEEK_CALL = '<｜tool▁call▁begin｜>function<｜tool▁sep｜>price\n```json\n{"of": "oolong"}\n```<｜tool▁call▁end｜>'


@pytest.mark.parametrize(
    ("name", "row", "wanted"),
    [
        ("deepseek_r1_distill", PLAIN, [f"\n</think>\n\n42{DEEPSEEK_END}"]),
        ("deepseek_r1_distill", THOUGHT, [f"why\n</think>\n\n42{DEEPSEEK_END}"]),
        ("deepseek_r1_distill", FIELD, [f"why\n</think>\n\n42{DEEPSEEK_END}"]),
        (
            "deepseekv3_v2",
            CALLS,
            [f"<｜tool▁calls▁begin｜>{DEEPSEEK_CALL}<｜tool▁calls▁end｜>{DEEPSEEK_END}", f"42{DEEPSEEK_END}"],
        ),
        ("olmo3_think", THOUGHT, ["\nwhy\n</think>\n\n42</s>"]),
        ("nemotron_3_nano", PLAIN, ["</think>42<|im_end|>"]),
        ("gemma4_v7", PLAIN, ["42<turn|>"]),
        ("glm4_7", PLAIN, ["</think>42<|user|>"]),
        ("glm4_7", THOUGHT, ["why</think>42<|user|>"]),
        (
            "glm4_7",
            CALLS,
            [
                "</think><tool_call>price<arg_key>of</arg_key><arg_value>oolong</arg_value></tool_call><|observation|>",
                "</think>42<|user|>",
            ],
        ),
        (
            "gptoss",
            CALLS,
            [
                ' to=functions.price<|channel|>commentary json<|message|>{"of": "oolong"}<|call|>',
                "<|channel|>final<|message|>42<|return|>",
            ],
        ),
        (
            "gptoss",
            FIELD,
            ["<|channel|>analysis<|message|>why<|end|><|start|>assistant<|channel|>final<|message|>42<|return|>"],
        ),
        (
            "gptoss",
            {"messages": [user("apple"), reply("", tool_calls=[CALL], thinking="why", weight=0), RESULT, reply("42")]},
            ["<|channel|>final<|message|>42<|return|>"],
        ),
        ("qwen3", THOUGHT, ["<think>\nwhy\n</think>\n\n42<|im_end|>"]),
        ("qwen3", PLAIN | {"chat_template_kwargs": {"enable_thinking": False}}, ["42<|im_end|>"]),
        (
            "qwen3",
            {"messages": [user("a"), reply("b", reasoning_content="c", weight=0), *FIELD["messages"]]},
            ["<think>\nwhy\n</think>\n\n42<|im_end|>"],
        ),
        ("inkling", PLAIN, ["<|content_text|>42<|end_message|><|content_model_end_sampling|>"]),
        ("phi3", PLAIN, ["42<|end|>"]),
    ],
)
def test_a_reply_is_what_the_model_would_write(name, row, wanted):
    assert [text for _, text in trained_turns(tokenizer_for(name), row)] == wanted


def test_mistrals_lone_space_is_a_target_and_its_system_message_is_in_each_prompt():
    tokenizer = tokenizer_for("mistral_7b_v0_3", sentencepiece=True)
    assert [(tokenizer.decode(before), text) for before, text in trained_turns(tokenizer, CHATS["system"])] == [
        ("<s>[INST] Tersely\n\napple[/INST]", " 42</s>"),
        ("<s>[INST] apple[/INST] 42</s>[INST] Tersely\n\npear[/INST]", " 17</s>"),
    ]


def test_arguments_that_must_be_a_string_stay_the_string_that_they_were():
    call = CALL | {"function": {"name": "price", "arguments": '{"of":"é",  "at":1.50}'}}
    row = {"messages": [user("apple"), reply(None, tool_calls=[call])]}
    assert '\n{"of":"é",  "at":1.50}\n' in trained_turns(tokenizer_for("deepseekv3"), row)[0][1]


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith(("deepseekv3", "deepseek_r1"))])
def test_every_deepseek_template_trains_a_tool_call(name):
    assert outcome(name, CALLS) == "exact"


def test_a_template_that_ends_the_turn_between_tool_calls_is_refused():
    row = {"messages": [user("apple"), reply(None, tool_calls=[CALL] * 3)]}
    with pytest.raises(mw.UsageError, match="ends the turn between the tool calls of message 2"):
        trained_turns(tokenizer_for("deepseekv3_v3"), row)


def test_reasoning_after_a_prompt_that_turns_it_off_is_refused():
    with pytest.raises(mw.UsageError, match=r"turns thinking off.*enable_thinking=true"):
        trained_turns(tokenizer_for("gemma4_v10"), FIELD)


def test_a_models_name_gives_its_template():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    wanted = transformers.AutoTokenizer.from_pretrained(name).chat_template
    assert read_template(mw.Plan(data={"chat_template": name})) == wanted
