"""Making a fixed batch size dynamic, by following the samples from the inputs to the outputs."""
