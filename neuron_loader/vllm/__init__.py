"""Serving with vLLM: a plugin that takes over its loading, and a launcher for its server."""
