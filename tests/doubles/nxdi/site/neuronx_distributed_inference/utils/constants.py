from neuronx_distributed_inference.models import CLASSES

MODEL_TYPES = {family: {"causal-lm": cls} for family, cls in CLASSES.items()}
