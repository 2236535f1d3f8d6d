"""Shadow mode: a pass reads the live cluster, and what it would change is only recorded.

Writes, to remote clusters too, and effects never reach the live back end. Not even a dry run is sent,
so a shadow worker needs no right to write. Observations do run.
"""

import time

from decklog.api.backend import Backend
from decklog.api.simulation import Simulation


class ShadowBackend(Simulation):
    def __init__(self, live: Backend) -> None:
        super().__init__(live, time.time() - live.elapsed())
