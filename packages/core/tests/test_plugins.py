import json
import os
import subprocess
import sys
from types import SimpleNamespace

import click
import numpy as np
import pytest
from click.testing import CliRunner

import meshwright as mw
from meshwright.cli import main
from meshwright.descriptions import Choice, Command, Kernel
from meshwright.registry import registry
from meshwright.testing import installed


def run(*arguments):
    return CliRunner().invoke(main, arguments)


def test_a_plugin_adds_commands_and_leaves_none_behind(plugin):
    hello = click.Command("hello", callback=lambda: click.echo("hi"))
    with installed(plugin(commands=[Command("say hello", hello, summary="greets.")])):
        assert "hello: greets." in run("--help").output
        assert run("say", "hello").output == "hi\n"
        assert "Did you mean hello?" in run("say", "helo").stderr
    assert run("say", "hello").exit_code == 2


@pytest.mark.parametrize(("error", "status"), [(mw.UsageError, 2), (mw.MeshwrightError, 1)])
def test_errors_become_a_message_and_a_status(plugin, error, status):
    def fail():
        raise error("[bold]stays text[/bold]")

    with installed(plugin(commands=[Command("fail", click.Command("fail", callback=fail), summary="")])):
        result = run("fail")
    assert (result.exit_code, result.stdout, result.stderr) == (status, "", "Error: [bold]stays text[/bold]\n")


def test_a_broken_entry_point_shows_its_error_each_time_and_the_others_work(tmp_path):
    (tmp_path / "exploding.py").write_text("raise RuntimeError('no driver')")
    info = tmp_path / "a_boom-2.5.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: a-boom\nVersion: 2.5\n")
    (info / "entry_points.txt").write_text("[meshwright]\nboom = exploding\n")
    script = """
import numpy as np, meshwright as mw
from meshwright.cli import main
for name in ("boom", "boom", "other"):
    try:
        mw.quantize(np.ones(4), name)
    except mw.MeshwrightError as error:
        assert "no driver" in str(error) and isinstance(error.__cause__, RuntimeError)
        print(type(error).__name__)
print(mw.ops.norm(np.ones(2), eps=0))
main(["plugins"])
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    out = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    ).stdout
    assert out.startswith("PluginError\nPluginError\nUsageError\n[1. 1.]\n")
    assert "boom  (a-boom 2.5)\n  cannot run: RuntimeError: no driver" in out


def test_an_implementation_that_fails_to_import_does_so_each_time(plugin, tmp_path, monkeypatch):
    (tmp_path / "late_failure.py").write_text("raise ImportError('libfoo is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    kernel = Kernel("foo", "late_failure:norm", op="norm", frameworks=("numpy",), priority=5)
    with installed(plugin(quantizers=[Choice("foo", "late_failure:Foo")], kernels=[kernel])):
        for _ in range(2):
            with pytest.raises(mw.PluginError, match="libfoo is missing"):
                mw.quantize(np.ones(4), "foo")
            with pytest.raises(mw.PluginError, match="libfoo is missing"):
                mw.ops.norm(np.ones(4), implementation="foo")
        with pytest.warns(UserWarning, match="libfoo is missing"):
            assert mw.ops.norm(np.ones(2), eps=0).tolist() == [1, 1]


def test_two_plugins_that_claim_one_name_are_both_named(plugin, garden):
    with installed(plugin(quantizers=[Choice("steps", "elsewhere:Steps")]), "rival"):
        with pytest.raises(mw.PluginError, match=r"garden .* and rival .* quantizer 'steps'"):
            mw.quantize(np.ones(4), "steps")
        assert "both provide" in run("plugins").output


@pytest.mark.parametrize(
    ("module", "words"),
    [
        ({}, "MESHWRIGHT_API = 1"),
        ({"MESHWRIGHT_API": 99}, "needs core API 99"),
        ({"MESHWRIGHT_API": 1, "meshwright_kernels": mw.hookimpl(lambda stray: [])}, "stray"),
        ({"MESHWRIGHT_API": 1, "meshwright_kernel": mw.hookimpl(lambda: iter([]))}, "unknown hook 'meshwright_kernel'"),
        ({"MESHWRIGHT_API": 1, "meshwright_kernels": mw.hookimpl(lambda: ["fast"])}, "returned 'fast'"),
    ],
)
def test_a_malformed_plugin_is_told_what_is_wrong(module, words):
    with installed(SimpleNamespace(**module), "odd"):
        (listed,) = [item for item in json.loads(run("plugins", "--json").stdout) if item["name"] == "odd"]
        assert words in listed["error"]
        assert "plugins" in registry().names("commands")


def test_plugins_says_what_cannot_run_and_why(plugin):
    kernels = [
        Kernel("a", "x:y", op="norm", frameworks=("torch",), requires=("no_such_module",)),
        Kernel("b", "x:y", op="norm", frameworks=("torch",), unavailable=lambda: "there is no GPU"),
    ]
    with installed(plugin(kernels=kernels)):
        output = run("plugins").output
    assert "no_such_module is not installed" in output
    assert "there is no GPU" in output


@pytest.mark.parametrize("arguments", [["--help"], ["plugins"]])
def test_listing_imports_nothing_heavy(arguments):
    script = f"""
import functools, importlib.metadata, sys
importlib.metadata.entry_points = functools.partial(importlib.metadata.entry_points, name="core")  # Hides the others.
from meshwright.cli import main
main({arguments}, standalone_mode=False)
assert not sys.modules.keys() & {{"torch", "jax", "transformers", "numpy", "pydantic"}}
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=False).returncode == 0


def test_dispatch_takes_the_best_kernel_that_can_and_asks_once(plugin):
    asked = []

    def declines(call):
        asked.append(call)
        return "it has no layernorm" if "layernorm" in call.features else None

    fast = Kernel("fast", lambda x, *_, **__: "fast", op="norm", frameworks=("numpy",), priority=9, declines=declines)
    x = np.ones((2, 4), np.float32)
    with installed(plugin(kernels=[fast])):
        assert [mw.ops.norm(x), mw.ops.norm(x)] == ["fast", "fast"]
        assert [(call.framework, call.device, call.dtype, call.width) for call in asked] == [
            ("numpy", "cpu", "float32", 4)
        ]
        assert not mw.ops.norm(x, kind="layernorm").any()
        with pytest.raises(mw.UsageError, match="it has no layernorm"):
            mw.ops.norm(x, kind="layernorm", implementation="fast")
        with pytest.raises(mw.UsageError, match="Did you mean fast"):
            mw.ops.norm(x, implementation="fsat")
    assert mw.ops.norm(x).shape == (2, 4)
