"""`make certify`: check whether an edit changed any result, and update score/numerics.lock. See CONTRIBUTING.md."""
