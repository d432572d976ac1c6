"""What the tests share: the reference, the catalog of calls, and the devices."""
