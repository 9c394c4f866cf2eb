"""The plugin registry: discovers the installed plugins, and imports what they describe when it is asked for."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

import pluggy

from meshwright.descriptions import Description, Kernel
from meshwright.errors import PluginError, UsageError, suggest, summary
from meshwright.hooks import API_VERSION, Hooks
from meshwright.installing import explain_import, needs_package, provider

__all__ = ["Entry", "Registry", "registry"]

_PREFIX = "meshwright_"


@dataclass
class Plugin:
    """An installed plugin: what it provides by kind, or the error that it raised."""

    name: str
    package: str
    version: str
    provides: dict[str, list[Description]] = field(default_factory=dict)
    error: Exception | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.package} {self.version})"


@dataclass(frozen=True)
class Entry:
    """One thing in the registry.

    Attributes:
        plugin: The plugin that provides it, with its `name`, `package` and `version`.
        description: What that plugin's hook returned, one of `meshwright.descriptions`.
    """

    plugin: Plugin
    description: Any

    def load(self) -> Any:
        """Import the implementation. A failure is raised anew each time.

        Raises:
            UsageError: It cannot run here.
            PluginError: Its import failed.
        """
        description = self.description
        if obstacle := description.obstacle():
            raise UsageError(f"{description.name}, of the plugin {self.plugin}, cannot run here: {obstacle}.")
        if not isinstance(description.target, str):
            return description.target
        try:
            return resolve_name(description.target)
        except Exception as error:
            if message := explain_import(error):
                raise UsageError(message) from error
            raise PluginError(
                f"The plugin {self.plugin} failed to load {description.name}: {summary(error)}. "
                "Update or uninstall its package."
            ) from error


class Registry:
    """The plugins of one process. A broken plugin is recorded, and does not stop the others.

    A *kind* is a hook's name without `meshwright_`, such as "quantizers".
    """

    def __init__(self) -> None:
        self.plugins: list[Plugin] = []
        # Decisions that hold for as long as the set of plugins does.
        self.cache: dict[Any, Any] = {}

    def add(self, plugin: Plugin, load: Callable[[], object]) -> None:
        """Register a plugin, and call its hooks.

        Args:
            plugin: Its record, which is given the hooks' results or their error.
            load: Imports and returns its module.
        """
        try:
            plugin.provides = _call_hooks(plugin.name, load())
        except Exception as error:
            plugin.error = error
        self.plugins.append(plugin)
        self.cache.clear()

    def remove(self, plugin: Plugin) -> None:
        """Unregister a plugin.

        Args:
            plugin: The record that `add` was given.
        """
        self.plugins.remove(plugin)
        self.cache.clear()

    def entries(self, kind: str) -> list[Entry]:
        """List everything of one kind.

        Args:
            kind: A hook's kind.
        """
        return [Entry(plugin, item) for plugin in self.plugins for item in plugin.provides.get(kind, ())]

    def names(self, kind: str) -> list[str]:
        """List the names of everything of one kind, in order.

        Args:
            kind: A hook's kind.
        """
        return sorted({entry.description.name for entry in self.entries(kind)})

    def find(self, kind: str, name: str) -> Entry:
        """Look up the one entry of a kind and a name, or raise an error that says what to install or to write.

        Args:
            kind: A hook's kind.
            name: The description's name.
        """
        for entry in self.entries(kind):
            if entry.description.name == name:
                return self.unique(kind, entry)
        noun = _singular(kind)
        if error := self.uninstalled(kind, name, f"The {noun} {name}"):
            raise error
        raise self.missing(name, f"There is no {noun} named {name!r}. {suggest(name, self.names(kind))}")

    def unique(self, kind: str, entry: Entry) -> Entry:
        """Return an entry, or raise a `PluginError` if a second one claims its name.

        Args:
            kind: A hook's kind.
            entry: One of that kind.
        """
        rivals = [other.plugin for other in self.entries(kind) if _clash(other.description, entry.description)]
        if len(rivals) > 1:
            raise PluginError(
                f"The plugins {' and '.join(map(str, rivals))} both provide the {_singular(kind)} "
                f"{entry.description.name!r}. Uninstall one of them."
            )
        return entry

    def uninstalled(self, kind: str, name: str, subject: str) -> Exception | None:
        """The error to raise for a name whose package is one of Meshwright's own, and absent or broken. Else None.

        Args:
            kind: A hook's kind.
            name: The name that was not found.
            subject: What the user asked for, as the start of a sentence.
        """
        package = provider(kind, name)
        if package is None or any(plugin.name == package and plugin.error is None for plugin in self.plugins):
            return None
        return self.missing(package, needs_package(subject, package))

    def missing(self, name: str, message: str) -> Exception:
        """The error to raise for a name that nobody provides. It mentions the broken plugins that may have meant to.

        Args:
            name: The name that was not found.
            message: What to say if no plugin is broken.
        """
        error: Exception = UsageError(message)
        for plugin in self.plugins:
            if plugin.error is None:
                continue
            failure = f"The plugin {plugin} failed to load: {summary(plugin.error)}."
            if plugin.name == name:
                error = PluginError(f"{failure} Update or uninstall its package.")
                error.__cause__ = plugin.error
                return error
            error = UsageError(f"{error}\n{failure} It may be the one that provides {name!r}.")
            error.__cause__ = plugin.error
        return error


def _singular(kind: str) -> str:
    return kind.replace("ies", "ys")[:-1].replace("_", " ")


def _clash(one: Description, other: Description) -> bool:
    if isinstance(one, Kernel) and isinstance(other, Kernel):
        return (one.name, one.op) == (other.name, other.op) and bool({*one.frameworks} & {*other.frameworks})
    return one.name == other.name


def _call_hooks(name: str, module: object) -> dict[str, list[Description]]:
    needed = getattr(module, "MESHWRIGHT_API", None)
    if needed is None:
        raise PluginError(f"it does not state the core API that it needs; add MESHWRIGHT_API = {API_VERSION}")
    if needed not in range(1, API_VERSION + 1):
        raise PluginError(f"it needs core API {needed!r}, and this meshwright-core has {API_VERSION}")
    # A manager for each plugin, so that every result and every error has a known owner.
    manager = pluggy.PluginManager("meshwright")
    manager.add_hookspecs(Hooks)
    manager.register(module, name)
    manager.check_pending()
    provides: dict[str, list[Description]] = {}
    for hook in manager.get_hookcallers(module) or ():
        items = [item for result in hook() for item in result]
        if strays := [item for item in items if not isinstance(item, Description)]:
            raise PluginError(f"{hook.name} returned {strays[0]!r}, which is not from meshwright.descriptions")
        provides[hook.name.removeprefix(_PREFIX)] = items
    return provides


@cache
def registry() -> Registry:
    """The registry of the installed plugins. Their entry points are read once."""
    installed = Registry()
    for point in sorted(entry_points(group="meshwright"), key=lambda point: point.name):
        package = point.dist.name if point.dist else "unknown"
        version = point.dist.version if point.dist else "unknown"
        installed.add(Plugin(point.name, package, version), point.load)
    return installed
