"""Write the references, or with --check say which are out of date. Either fails if a description is missing."""

import argparse
import sys

from docs.generate import commands_page, exports, plan_page, python_page, schema
from docs.generate.checkout import ROOT


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m docs.generate", description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing")
    check = parser.parse_args().check
    problems = [f"{name} has no docstring. Write one." for name in plan_page.undescribed()]
    problems += exports.problems()
    for name, text in {
        "commands.md": commands_page.render(),
        "plan.md": plan_page.render(),
        "plan.schema.json": schema.render(),
        "python.md": python_page.render_for_users(),
        "plugin-api.md": python_page.render_for_plugins(),
    }.items():
        path = ROOT / "docs/reference" / name
        if not check:
            path.write_text(text, encoding="utf-8", newline="\n")
        elif not path.exists() or path.read_text(encoding="utf-8") != text:
            problems.append(f"docs/reference/{name} is out of date. Run: {parser.prog}")
    sys.exit("\n".join(problems) or None)


main()
