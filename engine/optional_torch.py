"""The error for a feature that needs torch, which the native kernels run without."""

from collections.abc import Iterator
from contextlib import contextmanager

from baton.runtime.errors import SetupError, one_line

INSTALL_TORCH = "install it with `make torch` in a clone, or with `pip install torch`"


@contextmanager
def needs_torch(feature: str) -> Iterator[None]:
    """Wrap the import of a module that imports torch."""
    try:
        yield
    except (ImportError, OSError) as error:
        raise SetupError(
            f"{feature} needs torch, which does not load ({one_line(error)}); {INSTALL_TORCH}"
        ) from error
