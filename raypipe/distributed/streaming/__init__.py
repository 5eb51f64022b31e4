"""`stream`: actors that feed the ranks of a training run."""
