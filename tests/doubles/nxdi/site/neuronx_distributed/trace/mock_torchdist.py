from unittest import mock


def mock_distributed(world_size):
    return mock.patch("torch.distributed.init_process_group")
