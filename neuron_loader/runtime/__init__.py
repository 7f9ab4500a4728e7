"""Runs a prepared folder: on a device through the Neuron libraries, or on the CPU as a reference."""
