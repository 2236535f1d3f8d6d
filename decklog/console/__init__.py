"""A read-only web console and JSON API over history.

`server.Console` answers requests, behind `access`. Each page and its API call are one entry of `routes`:
parameters from `asking`, and a function from `views`. `relay` is the part that runs inside `decklog run`;
it and `access` load neither SQL nor templates.
"""
