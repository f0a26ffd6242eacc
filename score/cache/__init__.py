"""Cache keys: what decides whether a stored result is reused. docs/store.md states the rules."""
