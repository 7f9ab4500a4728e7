"""AWS's builds import this whatever the model, and use it only for images."""

transforms = None
