"""The sources and the build of libcyloss, the C library. No wheel holds this folder."""
