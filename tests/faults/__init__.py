"""The guarantees, and the traps on the way to them, under faults on real servers."""
