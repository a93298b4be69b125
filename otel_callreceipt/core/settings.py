"""`callreceipt.toml`, or `[tool.callreceipt]` in `pyproject.toml`."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from .errors import InputError
from .files import read_text
from .policy import Policy
from .table import Table, fold, respell

_SECTIONS = ("policy", "workflow", "release", "quality")
T = TypeVar("T", bound=Table)


@dataclass(frozen=True)
class Settings:
    policy: Policy = field(default_factory=Policy)
    workflows: Mapping[str, Policy] = field(default_factory=dict)  # by lower-case name
    path: str = "defaults"
    sections: Mapping[str, Any] = field(default_factory=dict)

    def policy_for(self, workflow: str | None) -> Policy:
        return self.workflows.get(workflow.lower(), self.policy) if workflow else self.policy

    def section(self, name: str, table: type[T]) -> T:
        """A section that a higher layer defines, such as `[release]`."""
        return table.parse(self.sections.get(name, {}), f"{self.path}: [{name}]")


def load_settings(path: str | os.PathLike[str] | None = None) -> Settings:
    """Read `path`, else `CALLRECEIPT_POLICY`, else the nearest settings at or above the working directory."""
    path = path or os.environ.get("CALLRECEIPT_POLICY")
    if path:
        document = _read(Path(path))
        if document is None:
            raise InputError(f"{path}: no [tool.callreceipt] table")
        return _parse(document, str(path))
    try:
        return _nearest(Path.cwd())
    except OSError as error:
        raise InputError(
            f"the working directory cannot be searched for settings ({error.strerror}); set CALLRECEIPT_POLICY"
        ) from None


def _nearest(here: Path) -> Settings:
    for folder in (here, *here.parents):
        for candidate in (folder / "callreceipt.toml", folder / "pyproject.toml"):
            if candidate.is_file() and (document := _read(candidate)) is not None:
                return _parse(document, str(candidate))
        if (folder / "pyproject.toml").exists() or (folder / ".git").exists():
            break  # the project's root: what lies above belongs to something else
    return Settings()


def _read(path: Path) -> Any:
    text = read_text(path, limit_mib=1)
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{path}: nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None
    tool = document.get("tool")
    if isinstance(tool, dict):
        for name in tool:  # passed over, it would leave calls to the default policy
            if name != "callreceipt" and fold(name) in ("callreceipt", "otelcallreceipt"):
                raise InputError(f"{path}: write [tool.{name}] as [tool.callreceipt]")
        return tool.get("callreceipt")
    return None if path.name == "pyproject.toml" else document


def _parse(document: object, path: str) -> Settings:
    if not isinstance(document, dict):
        raise InputError(f"{path}: [tool.callreceipt] must be a table")
    limits = {fold(key) for key in Policy.model_fields}
    if stray := next((key for key in document if fold(key) in limits), None):
        raise InputError(f"{path}: {stray} belongs under a [policy] line")
    try:
        sections = respell(document, _SECTIONS)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    policy = Policy.parse(sections.get("policy", {}), f"{path}: [policy]")
    overrides = sections.get("workflow", {})
    if not isinstance(overrides, dict):
        raise InputError(f"{path}: write each workflow as [workflow.<name>]")
    workflows = {
        name.lower(): policy.overridden(keys, f"{path}: [workflow.{name}]") for name, keys in overrides.items()
    }
    if len(workflows) < len(overrides):
        raise InputError(f"{path}: two [workflow.<name>] tables differ only in letter case")
    return Settings(policy, workflows, path, sections)
