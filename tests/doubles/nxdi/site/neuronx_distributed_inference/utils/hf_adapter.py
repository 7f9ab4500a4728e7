import json
from pathlib import Path


def load_pretrained_config(path):
    def load_config(config):
        vars(config).update(json.loads((Path(path) / "config.json").read_text()), _name_or_path=str(path))

    return load_config
