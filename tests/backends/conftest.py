from tests.release.conftest import healthy, mixed

__all__ = ["healthy", "mixed"]
