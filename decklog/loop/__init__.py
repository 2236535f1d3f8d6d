"""Shares one event loop between decklog and reconcilers that may block it.

`clock` tells time without the periods in which the loop was held up, so that no deadline is missed for
that reason alone. `turns` lets the loop serve its connections between two slow steps of reconcilers, and
`threads` runs the code that is expected to block. `chores` has recurring work share its wake-ups.
"""
