"""Brings a model to a target. Each new model is stored, read back and proved."""
