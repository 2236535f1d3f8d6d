"""Workers: they follow EVENTS, share out keys through leases, and run reconcilers."""
