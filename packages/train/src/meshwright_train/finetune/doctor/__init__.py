"""`meshwright doctor`: whether this machine can train, and what to do if it cannot."""

import json
import platform
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from textwrap import indent

import click

from meshwright.cli.plan_flags import json_flag
from meshwright.errors import summary
from meshwright.installing import how_to_install
from meshwright.registry import registry
from meshwright_train.finetune.commands import quieten_libraries
from meshwright_train.finetune.commands.answers import printable
from meshwright_train.finetune.doctor.check import Check

#: How long one group of checks may take.
TIMEOUT_SECONDS = 55
_REQUIRED_MODULES = {"torch": ("torch",), "jax": ("jax", "flax", "optax")}
# Each runs in a process of its own, for each framework.
_GROUPS = ("devices", "kernels", "step")
_LIBRARIES = ("torch", "triton", "jax", "jax-triton", "flax", "optax", "transformers", "numpy")
_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}
_WORKER = "import sys, meshwright_train.finetune.doctor.worker as worker; worker.main(*sys.argv[1:])"


@click.command()
@json_flag
def doctor(as_json: bool) -> None:
    """Check the install, the devices and the kernels, and train a tiny model. The status is 1 if a check failed."""
    quieten_libraries()
    checks = [_check_versions(), _check_plugins()]
    missing = {framework: _missing_modules(framework) for framework in _REQUIRED_MODULES}
    installed = [framework for framework, modules in missing.items() if not modules]
    for framework, modules in missing.items():
        if modules:
            detail = f"{modules[0]} is not installed, so nothing can train in {framework}. {how_to_install(*modules)}"
            checks.append(Check(framework, "warning" if installed else "failed", detail))
    checks += _check_frameworks(installed)
    if as_json:
        click.echo(json.dumps({"checks": list(map(asdict, checks))}))
    else:
        _print(checks)
    if any(check.status == "failed" for check in checks):
        sys.exit(1)


def _missing_modules(framework: str) -> list[str]:
    return [module for module in _REQUIRED_MODULES[framework] if find_spec(module) is None]


def _check_versions() -> Check:
    versions = [f"Python {platform.python_version()}"]
    for name in ("meshwright-core", *_LIBRARIES):
        with suppress(PackageNotFoundError):
            versions.append(f"{name} {version(name)}")
    return Check("versions", "ok", ", ".join(versions))


def _check_plugins() -> Check:
    plugins = registry().plugins
    if broken := [f"{plugin.package} does not load ({summary(plugin.error)})." for plugin in plugins if plugin.error]:
        return Check("plugins", "failed", " ".join([*broken, "Update or uninstall it."]))
    return Check("plugins", "ok", ", ".join(plugin.name for plugin in plugins))


def _check_frameworks(frameworks: list[str]) -> list[Check]:
    """All groups of all frameworks, at the same time."""
    tasks = [(framework, group) for framework in frameworks for group in _GROUPS]
    with ThreadPoolExecutor(max(1, len(tasks))) as threads:
        results = threads.map(lambda task: _check_in_subprocess(*task), tasks)
        return [check for checks in results for check in checks]


def _check_in_subprocess(framework: str, group: str) -> list[Check]:
    """So that a driver or a kernel that crashes or hangs costs only its own checks."""
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as results, tempfile.TemporaryFile() as log:
        command = [sys.executable, "-c", _WORKER, framework, group, results.name]
        try:
            status = subprocess.run(command, stdout=log, stderr=log, timeout=TIMEOUT_SECONDS, check=False).returncode
        except subprocess.TimeoutExpired:
            status = None
        checks = [Check(**json.loads(line)) for line in results]
        log.seek(0)
        log_lines = log.read().decode(errors="replace").splitlines()
    if status is None:
        detail = f"It did not end in {TIMEOUT_SECONDS} s. Run it again while the machine has no other work."
        checks.append(Check(f"{framework} {group}", "failed", detail))
    elif status:
        log_tail = " ".join(log_lines[-3:])
        detail = f"Its process ended with status {status}. Check the driver, and install {framework} again. {log_tail}"
        checks.append(Check(f"{framework} {group}", "failed", detail))
    return checks


def _print(checks: list[Check]) -> None:
    status_width = len("warning")
    name_width = max(len(check.name) for check in checks)
    margin = " " * (status_width + 2 + name_width + 2)
    for check in checks:
        status = click.style(f"{check.status:<{status_width}}", fg=_COLOURS[check.status])
        detail = indent(printable(check.detail), margin).lstrip()
        click.echo(f"{status}  {check.name:<{name_width}}  {detail}")
