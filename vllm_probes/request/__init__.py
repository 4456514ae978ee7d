"""A request from its admission to its last token. Nothing here imports vLLM."""
