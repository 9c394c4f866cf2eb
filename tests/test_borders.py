"""import-linter says which modules one package may import from another. This holds the names to their `__all__`."""

import ast
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = {path.name: path for path in ROOT.glob("packages/*/src/meshwright*") if path.is_dir()}


def file_of(module):
    package, *inner = module.split(".")
    path = PACKAGES[package].joinpath(*inner)
    files = (path / "__init__.pyi", path / "__init__.py", path.with_suffix(".py"))
    return next((file for file in files if file.exists()), None)


@cache
def exported_by(module):
    file = file_of(module)
    statements = ast.parse(file.read_text("utf-8")).body
    if file.suffix == ".pyi":
        return {alias.name for each in statements if isinstance(each, ast.ImportFrom) for alias in each.names}
    for each in statements:
        if isinstance(each, ast.Assign) and ast.unparse(each.targets[0]) == "__all__":
            return set(ast.literal_eval(each.value))
    return set()


def private_imports(source, package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] in PACKAGES.keys() - {package}:
            for alias in node.names:
                name = f"{node.module}.{alias.name}"
                if alias.name not in exported_by(node.module) and file_of(name) is None:
                    yield name


@pytest.mark.parametrize("package", sorted(PACKAGES))
def test_a_package_takes_only_exported_names_from_another(package):
    sources = [file.read_text("utf-8") for file in PACKAGES[package].rglob("*.py")]
    assert sources
    assert not [name for source in sources for name in private_imports(source, package)]


def test_a_name_that_is_not_exported_is_found():
    source = "from meshwright.plan import Plan, _section"
    assert list(private_imports(source, "meshwright_quant")) == ["meshwright.plan._section"]
