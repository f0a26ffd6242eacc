"""The synthetic datasets of drawn pedestrians."""
