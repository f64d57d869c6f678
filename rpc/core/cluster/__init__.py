"""The workers of the job, and the control plane through which they agree on that."""
