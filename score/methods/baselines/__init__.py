"""The baselines that SCORE is compared with. docs/methods.md states what each has been checked against."""
