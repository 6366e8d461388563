"""Changes to a whole model that come before any rewrite."""
