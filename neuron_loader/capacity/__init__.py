"""What a model takes of an instance: whether it fits, estimates for each stage, and the search for a degree."""
