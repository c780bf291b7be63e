"""A whole vLLM, stock against the plugin: `python3 -m bench.engine` (docs/engines.md)."""
