"""The built-in methods, one file each. registry.yaml lists them, and each is imported on first use."""
