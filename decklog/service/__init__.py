"""What every long-running command has: logs, health, metrics and an orderly stop.

Start with `server`, which runs a part. The part reports its problems to `health`. `listening` serves its
port, and `endpoints` has the answers for probes and metrics. `logs` formats the logs, `deadline` ends a
process that will not stop, `hosts` checks a request's Host header, and `requests` counts the requests to the
API server.

`probes` answers the kubelet while the event loop is held up, whereas `probing` is how a part checks a server
that it depends on.
"""
