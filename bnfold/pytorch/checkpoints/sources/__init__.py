"""The libraries that people train with, one in each file."""
