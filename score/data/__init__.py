"""Datasets as tables of path, person, camera, outfit and split, with image decoding, sampling and augmentation."""
