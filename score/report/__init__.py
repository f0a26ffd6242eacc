"""Build tables and figures from finished runs. Nothing here trains, and editing it changes no cache key.

published.csv holds every number that is quoted from the paper (Xu et al., 2026, Tables 1-10).
"""
