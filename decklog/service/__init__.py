"""What every long-running command has: logs, health, metrics and an orderly stop."""
