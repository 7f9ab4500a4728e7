"""Owns what we keep on disk: prepared folders, their manifests and journals, entries of compiled graphs, and locks."""
