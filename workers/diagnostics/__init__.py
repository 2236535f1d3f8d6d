"""What a worker tells about itself and its controllers: metrics, hot loops and likely mistakes.

`hotloops` slows a key down, with `feedback` to tell a loop from a busy key. `mistakes` warns of a reconciler
that blocks or changes what it read, and `metrics` has the Prometheus metrics.
"""
