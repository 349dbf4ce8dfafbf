"""The engine's searches: `branch` proposes a tree for any question, and `tune` the slopes of any bound."""
