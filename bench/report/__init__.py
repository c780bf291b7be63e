"""The results file as the tables and charts of docs/performance.md."""
