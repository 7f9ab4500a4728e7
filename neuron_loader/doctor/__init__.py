"""Finds what is wrong with a host or in a log, from one table of rules."""
