"""The settings of the backend."""
