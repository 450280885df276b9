"""Real models on real inputs, each audited. Run `make zoo`, or `python -m benchmarks.zoo NAME`."""
