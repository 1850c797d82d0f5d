"""Limits BLAS to one thread while streamhash's own threads occupy the cores.

Idle BLAS threads spin. On a busy machine a small decomposition then takes 70 times as long, and after a
matrix product they take a core from the scan that follows.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController


@lru_cache(1)
def _find_blas_libraries(_module_count: int) -> ThreadpoolController:
    """The search takes a millisecond, and only an import can load another library."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


class _BlasLimit:
    """A reference-counted limit. The application's own setting is restored when the count returns to 0."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0

    @contextmanager
    def limit_threads(self) -> Iterator[None]:
        with self._lock:
            if not self._reference_count:
                self._limiter = _find_blas_libraries(len(sys.modules)).limit(limits=1)
            self._reference_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._reference_count -= 1
                if not self._reference_count:
                    self._limiter.restore_original_limits()


_blas_limit = _BlasLimit()
os.register_at_fork(after_in_child=_blas_limit.reset)
limit_blas_threads = _blas_limit.limit_threads
