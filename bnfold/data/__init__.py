"""The user's data, and the code that loads it. Nothing here imports torch."""
