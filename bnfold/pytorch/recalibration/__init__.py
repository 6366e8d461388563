"""BatchNorm statistics from a training set."""
