def __getattr__(name):
    """Each target's value is its name."""
    if not name.startswith("AwsNeuron"):
        raise AttributeError(name)
    return name
