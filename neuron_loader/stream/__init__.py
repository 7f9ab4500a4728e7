"""Runs any Plan inside a memory budget. It knows no model: its unit is a band of rows, never a whole tensor."""
