"""The plugins that put hotforge's kernels into serving engines (docs/engines.md)."""
