"""A tensor-parallel model in NumPy that runs a prepared folder on the CPU, in float32.

It reads nothing but the folder, a band of one tensor at a time, and shares no arithmetic with `plans`:
how heads and experts line up is taken from the stored shapes, as the device takes it.
"""
