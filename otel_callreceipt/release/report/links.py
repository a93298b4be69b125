"""Addresses of a call's trace in a backend. The page fills in `{trace}` and `{window}`."""

from urllib.parse import quote, urlsplit

from ...core.errors import InputError


def jaeger_link(url: str) -> tuple[str, str]:
    """From the address of Jaeger's UI, or of its search page."""
    return "Jaeger", _base(url, "http://localhost:16686", "/search") + "/trace/{trace}"


def honeycomb_link(url: str) -> tuple[str, str]:
    """From the address of an environment or a dataset."""
    example = "https://ui.honeycomb.io/TEAM/environments/ENVIRONMENT"
    base = _base(url, example, "/home")
    if "/environments/" not in base and "/datasets/" not in base:
        raise InputError(f"expected an address such as {example}")
    return "Honeycomb", base + "/trace?trace_id={trace}{window}"


def _base(url: str, example: str, landing_page: str) -> str:
    """Without a password or a query, since reports are passed around."""
    try:
        parts = urlsplit(url.strip())
    except ValueError:
        parts = None
    if not parts or parts.scheme not in ("http", "https") or not parts.hostname:
        raise InputError(f"expected an address such as {example}")
    path = quote(parts.path, safe="/%").rstrip("/").removesuffix(landing_page)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
