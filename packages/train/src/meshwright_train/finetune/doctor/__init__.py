"""`meshwright doctor`: whether this machine can train, and what to do if it cannot."""

import json
import platform
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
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

#: How long a part of the checks may take.
SECONDS = 55
_FRAMEWORKS = {"torch": ("torch",), "jax": ("jax", "flax", "optax")}
_LIBRARIES = ("torch", "triton", "jax", "jax-triton", "flax", "optax", "transformers", "numpy")
_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}
_WORKER = "import sys, meshwright_train.finetune.doctor.worker as worker; worker.main(*sys.argv[1:])"


@click.command()
@json_flag
def doctor(as_json: bool) -> None:
    """Check the install, the devices and the kernels, and train a tiny model. The status is 1 if a check failed."""
    quieten_libraries()
    checks = [_versions(), _plugins()]
    missing = {name: [it for it in modules if find_spec(it) is None] for name, modules in _FRAMEWORKS.items()}
    present = [name for name in _FRAMEWORKS if not missing[name]]
    for name, modules in missing.items():
        if modules:
            detail = f"{modules[0]} is not installed, so nothing can train in {name}. {how_to_install(*modules)}"
            checks.append(Check(name, "warning" if present else "failed", detail))
    parts = [(name, part) for name in present for part in ("devices", "kernels", "step")]
    with ThreadPoolExecutor(max(1, len(parts))) as threads:
        for found in threads.map(lambda pair: _in_a_process(*pair), parts):
            checks += found
    if as_json:
        click.echo(json.dumps({"checks": list(map(asdict, checks))}))
    else:
        _print(checks)
    if any(check.status == "failed" for check in checks):
        sys.exit(1)


def _versions() -> Check:
    found = [f"Python {platform.python_version()}"]
    for name in ("meshwright-core", *_LIBRARIES):
        try:
            found.append(f"{name} {version(name)}")
        except PackageNotFoundError:
            continue
    return Check("versions", "ok", ", ".join(found))


def _plugins() -> Check:
    plugins = registry().plugins
    if broken := [f"{it.package} does not load ({summary(it.error)})." for it in plugins if it.error]:
        return Check("plugins", "failed", " ".join([*broken, "Update or uninstall it."]))
    return Check("plugins", "ok", ", ".join(plugin.name for plugin in plugins))


def _in_a_process(framework: str, part: str) -> list[Check]:
    """So that a driver or a kernel that crashes or hangs costs only its own checks."""
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as answers, tempfile.TemporaryFile() as log:
        command = [sys.executable, "-c", _WORKER, framework, part, answers.name]
        try:
            status = subprocess.run(command, stdout=log, stderr=log, timeout=SECONDS, check=False).returncode
        except subprocess.TimeoutExpired:
            status = None
        checks = [Check(**json.loads(line)) for line in answers]
        log.seek(0)
        last_lines = " ".join(log.read().decode(errors="replace").splitlines()[-3:])
    if status is None:
        detail = f"It did not end in {SECONDS} s. Run it again while the machine has no other work."
        checks.append(Check(f"{framework} {part}", "failed", detail))
    elif status:
        detail = (
            f"Its process ended with status {status}. Check the driver, and install {framework} again. {last_lines}"
        )
        checks.append(Check(f"{framework} {part}", "failed", detail))
    return checks


def _print(checks: list[Check]) -> None:
    width = max(len(check.name) for check in checks)
    for check in checks:
        detail = indent(printable(check.detail), " " * (width + 11)).lstrip()
        click.echo(f"{click.style(f'{check.status:<7}', fg=_COLOURS[check.status])}  {check.name:<{width}}  {detail}")
