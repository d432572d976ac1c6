"""cyloss timed on a GPU, beside its peers. See `python -m benchmarks.cuda --help`."""
