"""What an earlier start of a run has stored, and how the run goes on from it."""

import hashlib
import json
import logging
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from meshwright import MeshwrightError, Plan, Run, UsageError
from meshwright.errors import listing
from meshwright.registry import registry
from meshwright_checkpoint import DamageError
from meshwright_checkpoint.agreement import differences
from meshwright_checkpoint.storage import open_storage
from meshwright_train.finetune.checkpoints import identity_without_settings, open_store, plan_identity
from meshwright_train.finetune.data import cache
from meshwright_train.finetune.data.corpus import RULES
from meshwright_train.finetune.data.reading import Reader
from meshwright_train.finetune.job import Job, rows_key
from meshwright_train.finetune.run_folder import read_record

_log = logging.getLogger("meshwright.train")


@dataclass(frozen=True)
class StoredRun:
    """`identity` is that of its newest whole step, or else of its result. `record` and `plan` may be empty."""

    identity: dict[str, Any]
    record: dict[str, Any] = field(default_factory=dict)
    plan: dict[str, Any] = field(default_factory=dict)
    kept_steps: int = 0
    has_loss_scale: bool = False

    @staticmethod
    def find(plan: Plan, run: Run) -> "StoredRun | None":
        """None if nothing is stored that the run could go on from. Every process must call it."""
        found = run.on_rank_zero(partial(_read, plan))
        return None if found is None else StoredRun(**found)

    def completed(self, plan: Plan) -> Plan:
        """The plan, in which each omitted key that decides the result, or which steps stay, has this run's value."""
        keeps = self.plan.get("checkpoint", {})
        stored = self.identity | {f"checkpoint.{key}": keeps[key] for key in ("keep", "best") if key in keeps}
        if not keeps and self.kept_steps > 3:  # More than the default keeps, with a best step.
            stored["checkpoint.keep"] = "all"
        # A section's name says which other keys it has.
        plan = plan.replace(_omitted(plan, {key: it for key, it in stored.items() if key.endswith(".name")}))
        return plan.replace(_omitted(plan, stored))

    def check_unshared_keys(self, plan: Plan) -> None:
        """Refuse a key that the run did not know and that would change it, and a section of the run that is gone.

        A checkpoint compares only the keys that both it and the plan have.
        """
        stored = self.record.get("identity", {}) | self.identity
        current = plan_identity(plan)
        sections = [key[1:-1] for key, value in stored.items() if key.startswith("[") and value is not None]
        if gone := [name for name in sections if name not in registry().names("sections")]:
            raise UsageError(
                f"{plan.out} holds a run that was trained with [{gone[0]}], and no installed plugin has that section. "
                "Install it again, or choose another --out."
            )
        formerly = identity_without_settings(plan) | stored
        stated = {key: value for key, value in current.items() if _is_stated(plan, key)}
        has_new_value = any(key not in stored and formerly.get(key) != value for key, value in stated.items())
        if has_new_value:
            differing = differences(dict.fromkeys(stated) | formerly, stated)
            raise UsageError(
                f"{plan.out} holds another run, which differs in {differing}. Remove that from the plan, choose "
                "another --out, or pass --restart to set that run aside."
            )

    def check_data(self, job: Job, identity: dict[str, Any], *, is_finished: bool) -> None:
        """Where the rules that make tokens have been mended since, the run goes on with the mended tokens."""
        rules = self.record.get("data", {}).get("rules", 1)
        if rows_key("train") in self.identity or rules == RULES:
            return
        former = {key: self.identity.get(rows_key(key, rules)) for key in ("train", "eval")}
        if not (changed := [key for key in former if former[key] != identity[rows_key(key)]]):
            return
        if others := [key for key in changed if former[key] is not None and not self._has_same_files(job, key)]:
            raise UsageError(
                f"{job.plan.out} holds another run, which differs in the rows of data.{others[0]}. Name its data, or "
                "choose another --out."
            )
        if is_finished:
            return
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
        given = self.plan["data"].get(key) or self.plan["data"]["train"]
        former = [given] if isinstance(given, str) else [source["path"] for source in given]
        return [PurePath(path).name for path in former] == [PurePath(it.name).name for it in job.readers[key]]


def data_record(job: Job) -> dict[str, Any]:
    """For run.json: the version of the rules, and a digest of each key's files."""
    digests = {key: [_digest(reader) for reader in readers] for key, readers in job.readers.items()}
    return {"rules": RULES, "files": digests}


def _digest(reader: Reader) -> str:
    def read(_: Path) -> dict[str, Any]:
        digest = hashlib.sha256()
        for file in reader.files:
            with file.open() as stream:
                for chunk in iter(partial(stream.read, 2**20), b""):
                    digest.update(chunk)
        return {"digest": digest.hexdigest()[:16]}

    return str(cache.entry(("digest", [(file.name, file.stamp) for file in reader.files]), read)[1]["digest"])


def _is_stated(plan: Plan, dotted: str) -> bool:
    name, _, key = dotted.partition(".")
    return not key or key in plan.section(name).model_fields_set


def _omitted(plan: Plan, stored: dict[str, Any]) -> dict[str, Any]:
    found = {}
    if "seed" in stored and "seed" not in plan.model_fields_set:
        found["seed"] = stored["seed"]
    for dotted, value in stored.items():
        name, _, key = dotted.partition(".")
        if name not in registry().names("sections") or (section := plan.section(name)) is None:
            continue
        is_same_kind = key == "name" or stored.get(f"{name}.name") in (None, getattr(section, "name", None))
        is_omitted = key in type(section).model_fields and key not in section.model_fields_set
        # These are set even where they equal the default, so that nothing chooses them anew.
        is_chosen = dotted in ("optimizer.lr", "data.seq_len")
        if is_same_kind and is_omitted and (is_chosen or section.model_dump(mode="json").get(key) != value):
            found[dotted] = value
    return found


def _read(plan: Plan) -> dict[str, Any] | None:
    if plan.out is None:
        return None
    with suppress(MeshwrightError):  # The run itself says what is wrong with its folder, in its turn.
        record = read_record(plan.out) or {}
        stored_plan = {}
        if record:
            with suppress(OSError, ValueError):
                stored_plan = json.loads(open_storage(plan.out).read("plan.json"))
        store = open_store(plan, {})
        for step in reversed(steps := store.steps()):
            with suppress(DamageError):
                saved = store.open(step)
                has_loss_scale = any(name.startswith("loss_scale/") for name in saved.shapes)
                return asdict(StoredRun(saved.manifest.identity, record, stored_plan, len(steps), has_loss_scale))
        if "result" in record:
            return asdict(StoredRun(record["identity"], record, stored_plan))
    return None
