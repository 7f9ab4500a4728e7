def initialize_model_parallel(tensor_model_parallel_size, skip_collective_init=False, lnc_size=1):
    assert skip_collective_init, "there is no device to talk to"
