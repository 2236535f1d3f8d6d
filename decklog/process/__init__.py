"""Child processes and the files that they keep, for `decklog run` and the sandbox.

Start with `child`, which runs one process. `nats` runs nats-server with it, and `spare` a fork of this
process. `programs` installs programs on first use, and `files` has private files and directory locks.
"""
