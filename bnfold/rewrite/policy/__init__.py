"""Whether an exact rewrite is wanted: for speed in runtimes, noise in int8, precision and the size of the file."""
