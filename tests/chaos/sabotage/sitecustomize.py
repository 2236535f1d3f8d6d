"""Breaks the protection named in CHAOS_BREAK, in each process that has this folder on PYTHONPATH."""

import os

from tests.chaos.breaks import BREAKS

BREAKS[os.environ["CHAOS_BREAK"]].apply()
