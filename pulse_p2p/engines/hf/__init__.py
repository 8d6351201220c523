"""The default engine, which runs a transformers model in the node's own process."""
