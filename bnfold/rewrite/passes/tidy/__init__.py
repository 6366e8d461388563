"""The passes that remove what exporters and other rewrites leave behind."""
