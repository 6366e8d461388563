"""How a transform crosses each operator. Importing a module registers its rules."""

from bnfold.rewrite.propagate.rules import channelwise, layout  # noqa: F401
