"""Timing two models side by side, on any execution provider."""
