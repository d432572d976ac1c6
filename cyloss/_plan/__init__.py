"""The planner, which checks the arguments of a Python call and works out what the call means."""
