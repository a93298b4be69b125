"""How one replica is set up."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..core.errors import ConfigError
from ..integrations.hosted import NAMES

MIN_TOKEN = 16


def secret_variable(provider: str) -> str:
    return f"CALLRECEIPT_{provider.upper()}_SECRET"


@dataclass(frozen=True)
class Config:
    """Times are in seconds. Secrets come from the environment, since a command line is visible to every user."""

    token: str = field(default_factory=lambda: os.environ.get("CALLRECEIPT_TOKEN", "").strip(), repr=False)
    secrets: Mapping[str, str] = field(
        default_factory=lambda: {n: s for n in NAMES if (s := os.environ.get(secret_variable(n), "").strip())},
        repr=False,
    )
    store: str | None = None
    ledger: str | None = None
    file: str | None = None
    policy: str | None = None
    public_url: str | None = None
    read_only: tuple[str, ...] = ()
    grace: float = 5
    idle: float = 3600
    retention: float = 7 * 86400
    max_body_mib: int = 8
    max_rate: int = 2000

    def __post_init__(self) -> None:
        if len(self.token) < MIN_TOKEN:
            raise ConfigError(
                f"the server does not run unauthenticated. Set CALLRECEIPT_TOKEN to at least {MIN_TOKEN} random "
                "characters, such as the output of `openssl rand -hex 32`"
            )
        if self.token in self.secrets.values():
            raise ConfigError("CALLRECEIPT_TOKEN is also a provider's secret, which lets that provider read receipts")
        if not 0 <= self.grace <= self.idle < self.retention:
            raise ConfigError("--grace must not be longer than --idle, and --idle must be shorter than --retention")
        if self.public_url and not self.public_url.startswith(("http://", "https://")):
            raise ConfigError("--public-url must begin with https:// or http://")
        if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
            raise ConfigError("no receipts can be made while OTEL_SDK_DISABLED is set")

    def wait_after(self, stage: str) -> float:
        """How long a call must be quiet before it is judged. After `ended`, the provider still owes its report."""
        return {"open": self.idle, "ended": min(12 * self.grace, self.idle), "final": self.grace}[stage]
