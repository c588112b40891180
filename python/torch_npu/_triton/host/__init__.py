"""The interpreter. It runs many programs of a grid at once, as the first axis of each array."""
