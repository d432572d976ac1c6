"""The linear functions: an output layer and its loss or scores, a chunk of rows at a time."""
