"""How far a model that runs in floats can be from the real function that its graph describes."""
