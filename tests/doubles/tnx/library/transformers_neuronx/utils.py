def heads_per_rank(heads, kv_heads, tp):
    """Query and KV heads on one rank, once they are padded and copied."""
    queries = -(-heads // tp)
    if heads != kv_heads and kv_heads % tp == 0:
        return queries, kv_heads // tp
    if heads != kv_heads and (tp % kv_heads == 0 or queries == heads // kv_heads):
        return queries, 1
    return queries, queries
