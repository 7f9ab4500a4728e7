"""vLLM imports these whether or not it has adapters."""


class LoraServingConfig:
    pass


class LoraCheckpoint:
    pass
