"""One installation for each controller in a cluster, agreed through Leases in that cluster.

An installation is all the workers on one set of streams. They may write for an object only while they
hold the Lease `decklog-CONTROLLER` in its namespace, or in `default` if it has none. Namespaces are the
meeting place because a user with rights in one namespace can see nothing outside it.

- An installation that watches some namespaces holds and renews a Lease in each.
- A cluster-wide one holds and renews the Lease in `default`. In any other namespace it places a
  placeholder before its first reconcile there. That is not renewed: a rival writes a question on it, and the
  holder, which reads all of them whenever it renews, answers by writing it again.
- When a rival takes a namespace that has no placeholder yet, the cluster-wide holder overrules it, and
  leaves that namespace alone until the rival has let go.

No two machines' clocks are compared. A holder writes for `valid_seconds` from before its last look at
the Leases, and a rival takes one only after it has itself seen it unchanged for the longer `expiry_seconds`.

Start with `claim`, which is one controller's; `group` has all of a worker's. `holding` reads and writes the
Leases, `rivals` watches other installations', `tenure` says where a write is allowed now, and `stand_in`
renews while the event loop is held up.
"""

from decklog.workers.claims.claim import Claim
from decklog.workers.claims.group import Claims
from decklog.workers.claims.tenure import ClaimTiming

__all__ = ["Claim", "ClaimTiming", "Claims"]
