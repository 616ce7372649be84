"""Benchmarks and soaks. Run each from the top of the checkout, as `python -m bench.NAME`."""
