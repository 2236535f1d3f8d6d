"""What every workload shares: a fresh cluster, contenders to run on it, and the report."""
