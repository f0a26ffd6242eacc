"""Query-gallery similarities: cosine similarity, and its optional post-processing. Imports no torch."""
