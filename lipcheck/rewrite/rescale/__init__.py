"""Chooses a positive factor for each stored tensor, so that a model or its layers meet a target."""
