"""Constants in graphs."""
