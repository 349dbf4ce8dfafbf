"""The options of the public functions, read and checked."""
