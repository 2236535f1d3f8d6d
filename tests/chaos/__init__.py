"""A scaled deployment under seeded faults, judged from outside. `make chaos` runs it."""
