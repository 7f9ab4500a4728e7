import torch


def prepare_sampling_params(batch_size, top_k=1, top_p=1.0, temperature=1.0):
    columns = (torch.as_tensor(values, dtype=torch.float32) for values in (top_k, top_p, temperature))
    return torch.stack([column.expand(batch_size) for column in columns], dim=1)
