"""Readers that turn a dataset's files into the rows of one table. They never open an image."""
