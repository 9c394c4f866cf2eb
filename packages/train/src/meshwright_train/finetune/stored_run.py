"""Resuming: what an earlier start of a run has stored, and whether the plan and the data still agree with it."""

import hashlib
import json
import logging
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePath
from typing import Any

from meshwright import MeshwrightError, Plan, Run, UsageError
from meshwright.errors import listing
from meshwright.registry import registry
from meshwright_checkpoint import DamageError
from meshwright_checkpoint.agreement import differences
from meshwright_checkpoint.storage import open_storage
from meshwright_train.finetune.checkpoints import default_identity, former_settings, open_store, plan_identity
from meshwright_train.finetune.data import cache
from meshwright_train.finetune.data.corpus import RULES
from meshwright_train.finetune.data.reading import Reader
from meshwright_train.finetune.job import Job, data_digest_key
from meshwright_train.finetune.run_record import moved_with_run, read_record

# The default keeps so many checkpoints at most, if one is the best.
_DEFAULT_KEPT_STEPS = 3
# These are set even where they equal the default, so that nothing chooses them anew.
_ALWAYS_RESTORED = ("objective.name", "optimizer.lr", "data.seq_len")
_log = logging.getLogger("meshwright.train")


@dataclass(frozen=True)
class StoredRun:
    """A run that has a checkpoint or a result.

    Attributes:
        identity: That of its newest undamaged checkpoint, or else of its result.
        record: Its run.json, or nothing.
        plan: Its plan.json, or nothing.
        kept_steps: How many checkpoints it has.
        has_loss_scale: Whether that checkpoint holds a loss scale.
    """

    identity: dict[str, Any]
    record: dict[str, Any] = field(default_factory=dict)
    plan: dict[str, Any] = field(default_factory=dict)
    kept_steps: int = 0
    has_loss_scale: bool = False

    @staticmethod
    def find(plan: Plan, run: Run) -> "StoredRun | None":
        """The run in the plan's folder. None if nothing is stored to resume from. Every process must call it."""

        def read_as_json() -> dict[str, Any] | None:
            stored = _read_stored_run(plan)
            return None if stored is None else asdict(stored)

        fields = run.on_rank_zero(read_as_json)
        return None if fields is None else StoredRun(**fields)

    @property
    def data_digests(self) -> dict[str, str]:
        """The digests of its training and held-out data, by whichever rules they were tokenized."""
        names = {data_digest_key(key, rules) for key in ("train", "eval") for rules in range(1, RULES + 1)}
        return {name: digest for name, digest in self.identity.items() if name in names and digest}

    def fill_in(self, plan: Plan) -> Plan:
        """The plan, in which each omitted key that decides the result, or which steps stay, has this run's value."""
        checkpoint = self.plan.get("checkpoint", {})
        # A mode belongs to its metric.
        kept_keys = ("keep",) if "best" in plan.checkpoint.model_fields_set else ("keep", "best", "mode")
        stored = self.identity | {f"checkpoint.{key}": checkpoint[key] for key in kept_keys if key in checkpoint}
        stored |= {f"metrics.{key}": value for key, value in (self.plan.get("metrics") or {}).items()}
        if rewards := (self.plan.get("objective") or {}).get("rewards"):
            stored["objective.rewards"] = rewards
        stored |= former_settings(self.identity)
        stored.setdefault("objective.name", "sft")  # The data must not choose another for a run that had no choice.
        if not checkpoint and self.kept_steps > _DEFAULT_KEPT_STEPS:
            stored["checkpoint.keep"] = "all"
        if plan.section("precision") is None and stored.get("precision.name") == "auto":
            plan = plan.replace({"precision.name": "auto"})  # The same, but a section can be given its stored keys.
        # A section's name says which other keys it has, so the names come first.
        names = {key: value for key, value in stored.items() if key.endswith(".name")}
        plan = plan.replace(_omitted_settings(plan, names))
        return plan.replace(_omitted_settings(plan, stored))

    def check_unshared_keys(self, plan: Plan) -> None:
        """Refuse a key that the run did not know and that would change it, and a section of the run that is gone.

        A checkpoint compares only the keys that both it and the plan have.
        """
        stored = self.record.get("identity", {}) | self.identity
        current = plan_identity(plan)
        sections = [key[1:-1] for key, value in stored.items() if key.startswith("[") and value is not None]
        if uninstalled := [name for name in sections if name not in registry().names("sections")]:
            raise UsageError(
                f"{plan.out} holds a run that was trained with [{uninstalled[0]}], and no installed plugin has that "
                "section. Install it again, or choose another --out."
            )
        trained_with = default_identity(plan) | former_settings(stored) | stored
        explicit = {key: value for key, value in current.items() if _is_explicit(plan, key)}
        has_new_value = any(key not in stored and trained_with.get(key) != value for key, value in explicit.items())
        if has_new_value:
            differing = differences(dict.fromkeys(explicit) | trained_with, explicit)
            raise UsageError(
                f"{plan.out} holds another run, which differs in {differing}. Remove that from the plan, choose "
                "another --out, or pass --restart to set that run aside."
            )

    def check_data(self, job: Job, identity: dict[str, Any], *, is_finished: bool) -> None:
        """Compare the data of a run that began under older rules of tokenizing, whose digests no checkpoint compares.

        If the files are the same and only their tokens differ, the run goes on with the new tokens, and warns.

        Args:
            job: The data as they are now.
            identity: The run's identity as it is now.
            is_finished: Whether no step is left, so that there is nothing to warn of.

        Raises:
            UsageError: If the files are others.
        """
        stored_rules = self.record.get("data", {}).get("rules", 1)
        if data_digest_key("train") in self.identity or stored_rules == RULES:
            return
        stored_digests = {key: self.identity.get(data_digest_key(key, stored_rules)) for key in ("train", "eval")}
        changed = [key for key, digest in stored_digests.items() if digest != identity[data_digest_key(key)]]
        for key in changed:
            if stored_digests[key] is not None and not self._has_same_files(job, key):
                raise UsageError(
                    f"{job.plan.out} holds another run, which differs in the rows of data.{key}. Name its data, or "
                    "choose another --out."
                )
        if changed and not is_finished:
            _log.warning(
                "This version turns %s into other tokens than the one that began the run. It goes on from its stored "
                "weights, optimizer and step, with the mended tokens.",
                listing(f"data.{key}" for key in changed),
            )

    def _has_same_files(self, job: Job, key: str) -> bool:
        """A run that has no digest of its files is known by their names, if by anything."""
        if "data" in self.record:
            return bool(self.record["data"]["files"].get(key) == data_record(job)["files"].get(key))
        if key not in job.readers:
            return False
        if not self.plan:
            return True
        sources = self.plan["data"].get(key) or self.plan["data"]["train"]
        stored_paths = [sources] if isinstance(sources, str) else [source["path"] for source in sources]
        stored_names = [PurePath(path).name for path in stored_paths]
        return stored_names == [PurePath(reader.name).name for reader in job.readers[key]]


def data_record(job: Job) -> dict[str, Any]:
    """The entry "data" of run.json: the version of the rules of tokenizing, and a digest of each source's files."""
    digests = {key: [_digest_of_files(reader) for reader in readers] for key, readers in job.readers.items()}
    return {"rules": RULES, "files": digests}


def _digest_of_files(reader: Reader) -> str:
    def compute(_: Path) -> dict[str, Any]:
        digest = hashlib.sha256()
        for file in reader.files:
            with file.open() as stream:
                while chunk := stream.read(2**20):
                    digest.update(chunk)
        return {"digest": digest.hexdigest()[:16]}

    cache_key = ("digest", [(file.name, file.stamp) for file in reader.files])
    _, cached = cache.entry(cache_key, compute)
    return str(cached["digest"])


def _is_explicit(plan: Plan, dotted_key: str) -> bool:
    """Whether the plan itself sets this key of an identity. One that is in no section always counts as set."""
    name, _, key = dotted_key.partition(".")
    return not key or key in plan.section(name).model_fields_set


def _omitted_settings(plan: Plan, stored: dict[str, Any]) -> dict[str, Any]:
    """Those stored values that the plan omits, and that must be set for it to have them."""
    settings = {}
    if "seed" in stored and "seed" not in plan.model_fields_set:
        settings["seed"] = stored["seed"]
    for dotted_key, value in stored.items():
        name, _, key = dotted_key.partition(".")
        section = plan.section(name) if name in registry().names("sections") else None
        if section is None:
            continue
        # The keys of one optimizer, say, do not carry over to another.
        is_same_choice = key == "name" or stored.get(f"{name}.name") in (None, getattr(section, "name", None))
        is_omitted = key in type(section).model_fields and key not in section.model_fields_set
        if not (is_same_choice and is_omitted):
            continue
        if dotted_key in _ALWAYS_RESTORED or section.model_dump(mode="json").get(key) != value:
            settings[dotted_key] = value
    return settings


def _read_stored_run(plan: Plan) -> StoredRun | None:
    if plan.out is None:
        return None
    with suppress(MeshwrightError):  # The run itself says what is wrong with its folder, in its turn.
        record = read_record(plan.out) or {}
        stored_plan = {}
        if record:
            with suppress(OSError, ValueError):
                stored_plan = moved_with_run(json.loads(open_storage(plan.out).read("plan.json")), plan.out)
        store = open_store(plan, {})
        steps = store.steps()
        for step in reversed(steps):
            with suppress(DamageError):
                checkpoint = store.open(step)
                has_loss_scale = any(name.startswith("loss_scale/") for name in checkpoint.shapes)
                return StoredRun(checkpoint.manifest.identity, record, stored_plan, len(steps), has_loss_scale)
        if "result" in record:
            return StoredRun(record["identity"], record, stored_plan)
    return None
