"""Answers vLLM's calls to a transformers-neuronx model, from the per-rank files of a prepared folder."""

import json

import torch

from neuron_loader.reference import open_model


class ReferenceDevice:
    def __init__(self, folder, settings):
        print(f"Device settings: {json.dumps(settings.to_json())}", flush=True)
        self.model = open_model(folder.path)
        self.samples = bool(settings.neuron_config.get("on_device_generation"))
        self.caches = [None] * (settings.max_num_seqs + 1)

    def update_generation_config(self, _):
        """Sampling here is always greedy."""

    def __call__(self, input_ids, cache_ids, start_ids):
        rows = zip(input_ids.tolist(), cache_ids.tolist(), start_ids.flatten().tolist(), strict=True)
        logits = torch.cat([self._step(*row) for row in rows])
        return logits.argmax(-1, keepdim=True) if self.samples else logits

    def _step(self, tokens, positions, slot):
        if positions[0] == 0:
            self.caches[slot] = self.model.new_cache()
            tokens = tokens[: max(positions) + 1]  # the rest is padding
        assert self.caches[slot].length == positions[0], "Two sequences share a slot of the KV cache."
        return torch.from_numpy(self.model.feed(tokens, self.caches[slot], last_only=True))
