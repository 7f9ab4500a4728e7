"""Turns a Python number into the value field of an XLA literal."""

import torch

AS_BYTES = {
    "s8": "int8",
    "u8": "uint8",
    "s16": "int16",
    "f16": "float16",
    "bf16": "bfloat16",
    "f8e4m3fn": "float8_e4m3fn",
}


def serialize_torch(value, type_name):
    if type_name in AS_BYTES:
        tensor = torch.tensor([value]).to(getattr(torch, AS_BYTES[type_name]))
        return bytes(tensor.view(torch.uint8).tolist())
    return [{"p": bool, "f": float}.get(type_name[0], int)(value)]
