"""From a model and its options to a report, and to the attempts that a verdict takes."""
