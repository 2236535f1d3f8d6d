"""The one adapter for Kubernetes HTTP. Objects pass through it as bytes."""
