"""`linear_cross_entropy`: a linear layer and its loss, computed a chunk of rows at a time."""
