"""Inference with a trained encoder: loading, indexing, searching, and feature alignment between stages."""
