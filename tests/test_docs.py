"""The manual against the code: its examples run, what it names exists, and its references are current."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from functools import cache
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name

import click
import jsonschema
import pytest
from markdown_it import MarkdownIt

import meshwright as mw
from meshwright.cli import main
from meshwright.descriptions import Description
from meshwright.plan_files import override, parse_setting, read_plan_file
from meshwright.registry import registry

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT / "docs/reference"
WRITTEN = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("packages/*/README.md"))]
PAGES = [*WRITTEN, *sorted(REFERENCE.glob("*.md")), *sorted(ROOT.glob("examples/*/README.md"))]
# The sessions gpu and ray run the blocks that have these.
ELSEWHERE = ("import triton", "RayExecutor")
LOGGERS = ("meshwright.triton", "meshwright.graphs")
# These need the example plugin, so a page's excerpts of them are left to `nox -s plugin`.
OUTSIDE = sorted(ROOT.glob("examples/plugin/*.toml"))


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=[page.relative_to(ROOT).as_posix() for page in pages])


@cache
def tokens(page):
    found = MarkdownIt().enable("table").parse(page.read_text("utf-8"))
    return [each for token in found for each in (token, *(token.children or ()))]


def blocks(page, language):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info == language]


def spans(page):
    return [token.content for token in tokens(page) if token.type == "code_inline"]


def commands(page):
    """The words of each command in the page's shell blocks."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        for command in line.split(" && "):
            yield shlex.split(command, comments=True)


def after(program, words):
    starts = [index for index, word in enumerate(words) if word.rpartition("/")[2] == program]
    return words[starts[0] + 1 :] if starts else None


@cache
def schema():
    return json.loads((REFERENCE / "plan.schema.json").read_text("utf-8"))


def objections(values):
    return [error.message for error in jsonschema.Draft7Validator(schema()).iter_errors(values)]


@each_of([page for page in WRITTEN if blocks(page, "python")])
def test_the_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "docs"}
    for index, text in enumerate(blocks(page, "python")):
        if not any(sign in text for sign in ELSEWHERE):
            exec(compile(text, f"{page.name}, block {index + 1}", "exec", dont_inherit=True), names)


@each_of([page for page in WRITTEN if blocks(page, "toml")])
def test_the_toml_loads_as_plans(page, tmp_path):
    for text in blocks(page, "toml"):
        if not any(set(text.splitlines()) <= set(path.read_text("utf-8").splitlines()) for path in OUTSIDE):
            (tmp_path / "plan.toml").write_text(text, encoding="utf-8")
            mw.Plan.load(tmp_path / "plan.toml")
            assert not objections(tomllib.loads(text))


def parse(words, *, whole=True):
    """Raises as `meshwright` would at its flags and its plan. A mention in a sentence need not be `whole`."""
    command, context = main, None
    while isinstance(command, click.Group):
        context = click.Context(command, context)
        if not words and not whole:
            return
        if context.parent and (not words or words[0].startswith("-")):  # A group that runs one of its commands.
            words = [command.list_commands(context)[0], *words]
        command, words = command.get_command(context, words[0]), words[1:]
    given, extra, _ = command.make_parser(context := click.Context(command, context)).parse_args(list(words))
    assert not extra
    if whole:
        command.make_context(command.name, list(words), context)
    if isinstance(settings := given.get("settings"), list):
        mw.Plan(**override({}, dict(map(parse_setting, settings))))
    if str(given.get("plan_file")).startswith("examples/"):
        assert (ROOT / given["plan_file"]).is_file()


@each_of(WRITTEN)
def test_the_commands_parse(page, monkeypatch):
    # The readers' files and optional libraries are not here.
    monkeypatch.setattr(click.Path, "convert", lambda self, value, *_: value)
    monkeypatch.setattr(Description, "obstacle", lambda self: None)
    for words in commands(page):
        if own := after("meshwright", words):
            parse(own)
    for span in spans(page):
        if span.startswith("meshwright "):
            parse(shlex.split(span)[1:], whole=False)
        elif span.startswith("--set ") and "=" in span and "KEY" not in span:
            parse(["train", *shlex.split(span)])


@pytest.mark.parametrize(
    "line",
    ["trian", "train --modle x", "train --set lora.rnak=4", "train --framework tf", "export", "eval a.toml b.toml"],
)
def test_a_wrong_command_does_not_parse(line):
    with pytest.raises((mw.UsageError, click.UsageError, AssertionError)):
        parse(line.split())


@each_of(WRITTEN)
def test_the_extras_and_sessions_exist(page):
    for words in (*commands(page), *(span.split() for span in spans(page))):
        for word in after("pip", words) or ():
            if found := re.fullmatch(r"(\.[\w/-]*)(?:\[(.*)\])?", word.strip('"')):
                project = tomllib.loads((ROOT / found[1] / "pyproject.toml").read_text("utf-8"))["project"]
                assert set(filter(None, (found[2] or "").split(","))) <= set(project.get("optional-dependencies", ()))
        if "-s" in (own := after("nox", words) or ()):
            assert own[own.index("-s") + 1].strip('"').partition("(")[0] in sessions()


def sessions():
    return re.findall(r"^@nox\.session.*\n(?:@.*\n)*def (\w+)", (ROOT / "noxfile.py").read_text("utf-8"), re.MULTILINE)


def test_every_session_is_described():
    described = re.findall(r"^\| `(\w+)[`(]", (ROOT / "docs/contributing.md").read_text("utf-8"), re.MULTILINE)
    assert set(sessions()) <= set(described)


def has_key(path):
    """Whether the schema names a dotted key. Below a table that takes any key, all exist."""
    node = schema()
    for key in path.split("."):
        node = next((each for each in node.get("anyOf", ()) if "properties" in each), node)
        if "else" in node:
            return key in node["else"]["propertyNames"]["enum"]
        if "properties" not in node:
            return any(each.get("type") == "object" for each in (node, *node.get("anyOf", ())))
        if (node := node["properties"].get(key)) is None:
            return False
    return True


def ours(page):
    """The code spans that speak of Meshwright: in the tables of other libraries' settings, the right column's."""
    if page.name != "migrating.md":
        return spans(page)
    lines = [line.split(" | ")[-1] for line in page.read_text("utf-8").splitlines()]
    return [span for line in lines for span in re.findall("`(.*?)`", line)]


@each_of(WRITTEN)
def test_the_keys_and_names_exist(page):
    sections = {name for name, own in schema()["properties"].items() if "properties" in own}
    for span in ours(page):
        if not (found := re.fullmatch(r"(\w+)((?:\.\w+)+)(?: = (.+)|(\(.*))?", span)):
            continue
        first, rest, value, call = found.groups()
        if re.search(r"\.(py|json|jsonl|toml|onnx|txt|md)$", rest) or span in ("optimizer.step", "triton.jit"):
            continue
        if first in ("mw", "run") or first.startswith("meshwright"):
            owner = {"mw": "meshwright", "run": "meshwright.Run"}.get(first, first)
            if span not in (*LOGGERS, "run.rank", "run.size"):  # The last two are attributes of an instance.
                resolve_name(owner + rest)
        elif first in sections and not call:
            assert has_key(first + rest), span
            if value:  # The sentence may speak of any of the section's choices.
                values, own = tomllib.loads(span), schema()["properties"][first]
                names = own["properties"]["name"]["enum"] if "allOf" in own else []
                tries = [values, *({first: {"name": name, **values[first]}} for name in names)]
                assert not all(map(objections, tries)), span


def test_a_wrong_key_is_not_found():
    assert all(map(has_key, ("lora.rank", "optimizer.betas", "train.extensions.log.trigger", "model.config.any")))
    assert not any(map(has_key, ("lora.rnak", "lora.rank.more", "train.extensions.lgo", "train.extensions.log.x")))


def test_every_key_of_an_extension_is_described():
    """They are a class's arguments, so its docstring may do it, or its row in the manual."""
    rows = dict(re.findall(r"^\| `(\w+)` \|(.*)", (ROOT / "docs/loop.md").read_text("utf-8"), re.MULTILINE))
    for name, own in schema()["properties"]["train"]["properties"]["extensions"]["properties"].items():
        text = rows[name] + resolve_name(registry().find("extensions", name).description.target).__doc__
        keys = set(own["else"]["propertyNames"]["enum"]) - {"name", "trigger"}
        named = re.findall("`(.*?)`", text) + re.findall(r"^ +(\w+): ", text, re.MULTILINE)
        assert keys <= set(re.findall(r"\w+", " ".join(named))), name


def test_the_layers_arguments_that_replace_transformer_engines_exist():
    table = (ROOT / "docs/migrating.md").read_text("utf-8").partition("| Our `TransformerLayer` |")[2]
    named = {name for line in table.splitlines() for name in re.findall(r"`(\w+)", line.split(" | ")[-1])}
    code = resolve_name("meshwright_layers.nn.transformer.layer.TransformerLayer").__init__.__code__
    assert len(named) > 10
    assert named <= set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])


@cache
def anchors(page):
    headings = [token.content for before, token in pairwise(tokens(page)) if before.type == "heading_open"]
    found = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {name + f"-{n}" * bool(n) for name in found for n in range(found.count(name))}


def is_there(page, link):
    name, _, anchor = link.partition("#")
    target = (page.parent / name).resolve() if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_of(PAGES)
def test_the_links_resolve(page):
    links = [token.attrs["href"] for token in tokens(page) if token.type == "link_open"]
    assert not [link for link in links if "://" not in link and not is_there(page, link)]


def test_the_pages_that_files_name_exist():
    files = [*PAGES, *ROOT.glob("*.py"), *ROOT.glob("*.toml"), *ROOT.glob("tests/**/*.py")]
    files += [*ROOT.glob("packages/*/src/**/*.py"), *ROOT.glob("examples/*/*.py"), *ROOT.glob("examples/*/*.toml")]
    pattern = re.compile(r"\bdocs/[\w/.-]+\.(?:md|json)\b(?:#[\w-]+)?")
    named = {(path.relative_to(ROOT), link) for path in files for link in pattern.findall(path.read_text("utf-8"))}
    assert len(named) > 20
    assert not [each for each in named if not is_there(ROOT / "README.md", each[1])]


@each_of(WRITTEN)
def test_the_paths_exist(page):
    folders = [ROOT, *ROOT.glob("packages/*/src")]
    paths = [
        span for span in spans(page) if re.fullmatch(r"(meshwright\w*|packages|tests|examples|\.ci)/[\w/.-]*", span)
    ]
    assert not [path for path in paths if not any((folder / path).exists() for folder in folders)]


def test_the_readme_leads_to_every_page():
    text = (ROOT / "README.md").read_text("utf-8")
    assert not [page for page in ROOT.glob("docs/**/*.md") if f"({page.relative_to(ROOT).as_posix()})" not in text]


def generate(root, *flags):
    """With the frameworks and the optional libraries hidden, since the references must not depend on them."""
    hidden = ["torch", "jax", "flax", "optax", "triton", "ray", "matplotlib", "mlflow", "wandb", "datasets", "peft"]
    hide = f"import runpy, sys; sys.modules.update(dict.fromkeys({hidden}))"
    command = sys.executable, "-c", f"{hide}; runpy.run_module('docs.generate', run_name='__main__')", *flags
    return subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)


def test_the_references_are_current_and_describe_everything():
    result = generate(ROOT, "--check")
    assert result.returncode == 0, result.stderr


def test_a_missing_docstring_fails_that_check(tmp_path):
    copy = {"ignore": shutil.ignore_patterns("__pycache__", "tests", "native", "*.so")}
    for folder in ("docs", "packages"):
        shutil.copytree(ROOT / folder, tmp_path / folder, **copy)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for name, pattern in (
        ("layers/src/meshwright_layers/options/lora.py", r'(\n    rank: .*)\n    """(?s:.*?)"""'),
        ("core/src/meshwright/preparation.py", r'(\ndef report\(.*)\n    """(?s:.*?)"""'),
    ):
        path = tmp_path / "packages" / name
        path.write_text(re.sub(pattern, r"\1", path.read_text("utf-8")), encoding="utf-8")
    result = generate(tmp_path, "--check")
    assert result.returncode == 1
    for problem in (
        "lora.rank has no",
        "meshwright.report has no",
        "plan.md is out",
        "python.md is out",
        "json is out",
    ):
        assert problem in result.stderr


def test_the_python_reference_has_what_the_modules_export_when_they_run():
    text = (REFERENCE / "python.md").read_text("utf-8")
    headings = set(re.findall(r"^##+ (?:meshwright\.(?=\w+$))?(\S+)$", text, re.MULTILINE))
    modules = {*re.findall(r"^## (\S+)$", text, re.MULTILINE), *(p.name for p in ROOT.glob("packages/*/src/*"))}
    for module in modules:
        assert set(getattr(import_module(module), "__all__", ())) <= headings, module


def test_the_schema_takes_the_examples_and_a_plan_with_everything_filled_in():
    jsonschema.Draft7Validator.check_schema(schema())
    paths = [path for path in ROOT.glob("examples/*/*.toml") if path not in OUTSIDE]
    assert paths
    for path in paths:
        assert not objections(read_plan_file(path))
        assert not objections(mw.Plan.load(path).to_dict())


def test_the_schema_takes_the_defaults_of_every_section_and_choice():
    required = {"custom": {"precision": {"dtypes": "c=bf16"}, "schedule": {"points": [[0, 1]]}}}
    required["distill"] = {"objective": {"teacher": "a/teacher"}}
    for section, own in schema()["properties"].items():
        if "properties" in own:
            for name in own["properties"]["name"]["enum"] if "allOf" in own else [None]:
                values = {"name": name, **required.get(name, {}).get(section, {})} if name else {}
                assert not objections({section: values})
                assert not objections(mw.Plan(**{section: values}).to_dict())


@pytest.mark.parametrize(
    "text",
    [
        'mesh = "dp:2,tp:4"',
        'lora.targets = "q_proj,v_proj"',
        'sharding.dcn = "tp:2"',
        "sharding.rules = [['.*', ['fsdp', '']]]",
        'attention.forget = [0, 0.15]\ncheckpoint.keep = "all"',
        'precision = { name = "fp16-mixed", loss_scale = 128 }',
        'executor = { name = "ray", nodes = 2, environment = { A = 1 } }',
        'executor = { name = "slurm", setup = "module load cuda" }',
        'train = { compile = "inductor", extensions = ["log", "table"] }',
        'train.extensions = "log,table"',
        'train.extensions = { log = true, mine = { name = "accumulate", key = "loss" } }',
    ],
)
def test_the_schema_takes_the_other_forms_that_a_plan_may_have(text):
    mw.Plan(**tomllib.loads(text))
    assert not objections(tomllib.loads(text))


@pytest.mark.parametrize(
    "text",
    [
        "sede = 1",
        "seed = -1",
        'framework = "tensorflow"',
        'device = "CUDA 0"',
        "lora = 16",
        "lora.rnak = 4",
        "lora.rank = 0",
        "lora.rank = true",
        "lora.dropout = 1",
        "lora.targets = []",
        'model.remat = "some"',
        "attention.forget = [0, 2]",
        "attention.forget = [0]",
        "data.batch_size = 1.5",
        "mesh.up = 2",
        "sharding.zero = 3",
        'checkpoint.keep = "some"',
        'quant.name = "nf3"',
        "quant.block_size = 0",
        "precision.margin = 1",
        'precision.name = "custom"',
        'precision = { name = "mxfp8", format = "e4m3" }',
        "optimizer.momentum = 0.9",
        'optimizer = { name = "sgd", betas = [0.9, 0.99] }',
        'optimizer = { name = "adamw-8bit", eps = 1e-12 }',
        'schedule.name = "custom"',
        'executor = { name = "slurm", time = 120 }',
        "executor.wokers = 2",
        'train.extensions = ["lgo"]',
        "train.extensions.lgo = {}",
        'train.extensions.log.fiel = "a"',
        'train.extensions.mine = { name = "log", fiel = "a" }',
    ],
)
def test_the_schema_refuses_what_a_plan_refuses(text):
    with pytest.raises(mw.UsageError):
        mw.Plan(**tomllib.loads(text))
    assert objections(tomllib.loads(text))
