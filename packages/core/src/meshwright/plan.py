"""The plan: one frozen description of a run, whose sections come from plugins."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, overload

from pydantic import ConfigDict, Field, ValidationError

from meshwright.errors import PluginError, UsageError, suggest
from meshwright.installing import how_to_install
from meshwright.options import Options, PlanPlace, explain, validate
from meshwright.plan_files import naming_lines, override, read_plan_file
from meshwright.redaction import redacted_values
from meshwright.registry import registry

__all__ = ["Plan", "choose"]

_O = TypeVar("_O", bound=Options)
_FRAMEWORK_MODULES = {"torch": ("torch",), "jax": ("jax", "flax")}


class Plan(Options):
    """The configuration of a run. Each section is an attribute, such as `plan.lora.rank`.

    Args:
        **values: The keys below, and the sections: each as a mapping of its keys, or as its options. A mistake raises
            a `UsageError`.

    >>> Plan(seed=1).replace({"seed": 2}).seed
    2
    """

    model_config = ConfigDict(extra="allow")

    framework: Literal["torch", "jax"] | None = None
    """Absent, it is the one installed, and torch if both are."""
    device: str = Field("auto", pattern=r"^[a-z]+(:\d+)?$")
    """`auto` takes an accelerator if there is one. Others are `cpu`, `cuda`, `cuda:1` and so on."""
    seed: int = Field(0, ge=0, lt=2**63)
    """The random seed, for random init, shuffling the data, dropout and sampling."""
    out: PlanPlace | None = None
    """The run's output folder, or a URL for hosts that share no disk. Absent, it is `runs/` and the model's name."""

    def __init__(self, /, **values: Any) -> None:
        fields = type(self).model_fields
        top_level = {key: value for key, value in values.items() if key in fields}
        sections = {
            key: _section(key, value) for key, value in values.items() if key not in fields and value is not None
        }
        try:
            super().__init__(**top_level, **sections)
        except ValidationError as error:
            raise explain(error, type(self)) from None

    @classmethod
    def load(cls, path: str | Path, settings: Mapping[str, Any] | None = None) -> Self:
        """Read a plan from a TOML, YAML or JSON file.

        Args:
            path: The file. Paths in it are relative to its folder.
            settings: Values that override the file's, by dotted key, as `--set` gives them.
        """
        settings = dict(settings or {})
        values = override(read_plan_file(Path(path)), _displaced(settings) | settings)
        with naming_lines(Path(path), settings):
            return cls(**values)

    def replace(self, settings: Mapping[str, Any]) -> Self:
        """Return a copy of the plan with some keys changed.

        Args:
            settings: The new values, by dotted key. None removes a key or a section.
        """
        return type(self)(**override(self._given(), settings))

    def _given(self) -> dict[str, Any]:
        """The keys that were set, without the defaults."""
        given = {key: getattr(self, key) for key in self.model_fields_set}
        for key, section in (self.model_extra or {}).items():
            given[key] = {name: getattr(section, name) for name in section.model_fields_set}
        return given

    @overload
    def section(self, name: type[_O]) -> _O | None: ...
    @overload
    def section(self, name: str) -> Any: ...
    def section(self, name: str | type[Options]) -> Any:
        """A section's options, or None if it is optional and absent or its package is missing.

        Args:
            name: The section's name, or the class that its plugin registered, which the result then has as its type.
        """
        if not isinstance(name, str):
            name = _section_name(name)
        if given := (self.model_extra or {}).get(name):
            return given
        if name not in registry().names("sections") or registry().find("sections", name).description.optional:
            return None
        return _section(name, {})

    def to_dict(self) -> dict[str, Any]:
        """The whole plan as JSON values, with defaults filled in and secrets left out."""
        values = self.model_dump(mode="json", include=set(type(self).model_fields), exclude_none=True)
        for name in registry().names("sections"):
            if (section := self.section(name)) is not None:
                values[name] = section.model_dump(mode="json", exclude_none=True)
        without_secrets: dict[str, Any] = redacted_values(values)
        return without_secrets

    def choose_framework(self) -> Literal["torch", "jax"]:
        """The plan's framework, or else the one installed: torch if both are."""
        candidates: tuple[Literal["torch", "jax"], ...] = (self.framework,) if self.framework else ("torch", "jax")
        for name in candidates:
            if all(find_spec(module) for module in _FRAMEWORK_MODULES[name]):
                return name
        raise UsageError(
            f"This needs {' or '.join(candidates)}, which is not installed. {how_to_install(candidates[0])}"
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            return super().__getattr__(name)  # type: ignore[misc]
        if name not in registry().names("sections"):
            raise AttributeError(str(_unknown(name)))
        return self.section(name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker builds the plan again from its own plugins, and so can say which one it lacks."""
        return _rebuild, (self._given(),)

    def __hash__(self) -> int:
        return hash((self.framework, self.device, self.seed, self.out, frozenset(self.model_extra or ())))


def _section_name(options: type[Options]) -> str:
    """Empty if no installed plugin has registered the class. Only a section of the same class name is imported."""
    for entry in registry().entries("sections"):
        target = entry.description.target
        # A target may name the class by a module that only passes it on.
        if target is options or (str(target).endswith(f":{options.__qualname__}") and entry.load() is options):
            return str(entry.description.name)
    return ""


def _displaced(settings: Mapping[str, Any]) -> dict[str, None]:
    """Settings that remove a file's keys in whose place these stand, as `train.steps` does for `train.epochs`."""
    removals: dict[str, None] = {}
    for dotted, value in settings.items():
        name, _, key = dotted.partition(".")
        if value is None or not key or name not in registry().names("sections"):
            continue
        options = registry().find("sections", name).load()
        for alternatives in getattr(options, "alternatives", ()):
            if key in alternatives:
                removals |= {f"{name}.{other}": None for other in alternatives if other != key}
    return removals


def _rebuild(given: dict[str, Any]) -> Plan:
    return Plan(**given)


def choose(kind: str, values: Mapping[str, Any], base: type[Options], section: str) -> Any:
    """Build the options of the plugin that `values["name"]` selects among a hook's choices.

    Args:
        kind: The hook's kind, such as "quantizers".
        values: The `name`, and the other keys.
        base: The class of which the plugin's must be a subclass.
        section: The section's name in the plan, for errors.
    """
    entry = registry().find(kind, str(values["name"]))
    options = entry.load()
    if not (isinstance(options, type) and issubclass(options, base)):
        raise PluginError(f"In the plugin {entry.plugin}, {values['name']} is not a subclass of {base.__name__}.")
    return validate(options, values, section)


def _section(name: str, values: Any) -> Any:
    """Build a section's options from what the plan gives for it."""
    if name not in registry().names("sections"):
        raise _unknown(name)
    entry = registry().find("sections", name)
    section = entry.description
    options = entry.load()
    if isinstance(values, options):
        return values
    if isinstance(values, str) and hasattr(options, "parse"):
        values = options.parse(values)
    if not isinstance(values, Mapping):
        example = f", such as {name}.name" if "name" in options.model_fields else ""
        raise UsageError(f"{name} is a section, so it takes keys{example}, not {values!r}.", keys=[name])
    if section.choices is None:
        return validate(options, values, name)
    is_named = "name" in values
    values = {"name": section.default, **values}
    try:
        registry().find(section.choices, str(values["name"]))
    except UsageError as error:
        error.args = (f"{name}.name cannot be {values['name']!r}. {error}",)
        error.keys = (f"{name}.name",)
        raise
    chosen = choose(section.choices, values, options, name)
    if not is_named:
        chosen.model_fields_set.discard("name")
    return chosen


def _unknown(name: str) -> Exception:
    """The error for a top-level key that is no section, with the likeliest remedy."""
    if error := registry().uninstalled("sections", name, f"The section [{name}]"):
        return error
    for section in registry().entries("sections"):
        can_load = section.description.obstacle() is None
        if can_load and name != "name" and name in section.load().model_fields:
            return UsageError(
                f"The plan has no key {name}. Did you mean {section.description.name}.{name}?", keys=[name]
            )
    known = [*Plan.model_fields, *registry().names("sections")]
    error = registry().missing(name, f"The plan has no key {name}. {suggest(name, known)}")
    if isinstance(error, UsageError):
        error.keys = (name,)
    return error
