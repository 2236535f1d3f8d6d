"""The things that a controller declares: its watches, sources, settings, metrics and version.

Start with `declarations`, which holds them, and `watches`, which decides which keys a change wakes.
`projection` serves a watch's `on=`, `filtering` its selectors, and `scope` checks `scope="namespace"`.
"""
