"""Removing what exporters and other rewrites leave behind."""
