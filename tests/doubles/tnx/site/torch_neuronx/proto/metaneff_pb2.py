"""transformers-neuronx looks these names up, and uses the values only for its oldest models."""

import enum


class MetaTensor:
    DataType = enum.Enum("DataType", "UINT8 INT8 UINT16 INT16 INT32 INT64 FLOAT16 BFLOAT16 FLOAT DOUBLE")
