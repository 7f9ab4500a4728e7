"""Makes compiled graphs: traces without weights, watches the compiler, and caches what it makes."""
