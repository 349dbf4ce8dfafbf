"""Where a run's files go, and how a new model gets there."""
