"""`callreceipt`. Each module here whose name has no leading underscore is a command, loaded when it is used."""

import importlib
import pkgutil
from typing import Any

import click

from ..core.errors import CallReceiptError


class _Refusal(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except CallReceiptError as error:
            raise _Refusal(str(error)) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            raise _Refusal(f"{error.filename}: {error.strerror}" if error.filename else str(error)) from None


@click.group("callreceipt", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="otel-callreceipt")
def main() -> None:
    """Prove that a voice agent's calls did their job. Start with `callreceipt demo`."""
