"""Version 1. Regenerate the Python files with proto/generate."""
