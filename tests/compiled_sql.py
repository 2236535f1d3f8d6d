"""Has all the tests' databases share the SQL that SQLAlchemy has compiled.

An engine remembers only what it has compiled itself, and each test makes a new one. So compiling the same
statements again would take a sixth of the CPU of the store's tests.
"""

import threading

import sqlalchemy as sa
from cachetools import LRUCache

_compiled = LRUCache(5000)
_lock = threading.Lock()


class _ByDialectClass:
    """SQLAlchemy's key begins with the engine's own dialect object. All of one class compile alike here."""

    def get(self, key):
        with _lock:
            return _compiled.get((type(key[0]), *key[1:]))

    def __setitem__(self, key, compiled):
        with _lock:
            _compiled[type(key[0]), *key[1:]] = compiled


def share():
    cache = _ByDialectClass()
    sa.event.listen(
        sa.Engine, "engine_connect", lambda connection: connection.execution_options(compiled_cache=cache)
    )
