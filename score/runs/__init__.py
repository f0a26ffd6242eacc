"""Plan a run, train or load its stages from the cache, evaluate them, and save and compare the results."""
