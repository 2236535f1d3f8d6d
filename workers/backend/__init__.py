"""The back ends that serve a worker's reconciles, live or in shadow mode.

Start with `live`. For a write it makes the HTTP request with `requests`, and stores the intent through
`history`, which also sends the records, with the content that `contents` chooses. `settlements` keeps what
`ensure` has learnt, and `remotes` the clients for other clusters. `crowd` bounds the requests that are under
way. `shadow` wraps the live back end.
"""
