"""The report's tables. Each module has a `TABLE`, and is imported only in its own process."""

# By module, in the report's order: each table's share of the time, which is about its seconds.
SHARES = {
    "bandwidth": 125,
    "small_calls": 35,
    "autograd": 65,
    "output_layer": 130,
    "output_scores": 45,
    "numpy_arrays": 20,
}
NEED_TORCH = "autograd", "output_layer", "output_scores"
