"""For importing parts of trainguard after the program may have set its seeds. Imports only the standard library.

Some libraries use random numbers on import: Transformers imports httpx, which imports rich, which calls `random`.
"""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    """A library that is not imported yet has not been seeded."""
    with ExitStack() as restoring:
        restoring.callback(random.setstate, random.getstate())
        for name, read, write in (
            ("numpy.random", "get_state", "set_state"),
            ("torch", "get_rng_state", "set_rng_state"),
        ):
            if hasattr(module := sys.modules.get(name), write):
                restoring.callback(getattr(module, write), getattr(module, read)())
        yield
