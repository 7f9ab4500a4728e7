"""Owns what we keep on disk: prepared folders, their manifests and journals, locks, and the cache."""
