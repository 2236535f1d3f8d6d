"""The commands for writing and trying a controller, each in the module of its name.

A user meets them in this order: `demo`, `new`, `models`, `sandbox`, `manifests` and `check`.
`packaging` has `dockerfile` and `chart`, and `installing` the options of `manifests --install`.
"""
