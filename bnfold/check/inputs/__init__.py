"""Choosing the inputs that models are run on."""
