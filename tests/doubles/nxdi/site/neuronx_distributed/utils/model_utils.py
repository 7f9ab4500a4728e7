def init_on_device(device, force_custom_init_on_device=False):
    return device  # A torch.device is its own context manager.
