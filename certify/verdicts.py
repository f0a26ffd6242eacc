"""From the two probes' results to the components that need a new version."""

from collections.abc import Mapping
from typing import Any

from score.methods.registry import METHODS

Results = Mapping[str, Mapping[str, Any]]
"""The output of certify/probe.py: by case, its scope and its hashes, or its error."""
EVALUATION_COMPONENTS = ("evaluation", "cross-model-evaluation")


def list_dependents(scope: str) -> list[str]:
    """Return the components that a changed training result with this scope invalidates."""
    if scope == "all":
        return ["trainer", *METHODS]
    return [scope, "trainer"] if scope in METHODS else [scope]  # a user's method may call whatever a built-in one does


def find_changed_components(reference: Results, current: Results) -> dict[str, str]:
    """Compare two versions' results bitwise.

    Args:
        reference: The results under the last certified commit.
        current: The results under the working tree, none of which is an error.

    Returns:
        By component, the reason why it needs a new version.
    """
    reasons: dict[str, str] = {}
    comparable_cases = []
    for case, actual in current.items():
        expected = reference[case]
        if expected.get("error", "").startswith("Unknown"):  # a new method or setting has no stored results
            continue
        if expected.get("output") != actual["output"]:
            reasons = dict.fromkeys(list_dependents(actual["scope"]), f"the results differ in {case}") | reasons
        elif "evaluation" in actual and actual["scope"] != "custom-backbones":
            comparable_cases.append(case)

    # Scores can be compared only where the weights are equal, and the cross-model ones need two stages.
    if not any("'epochs': 0" not in case for case in comparable_cases):
        reasons["cross-model-evaluation"] = "no run of two stages has equal weights to compare it on"
    if not comparable_cases:
        reasons["evaluation"] = "no run has equal weights to compare it on"
    for case in comparable_cases:
        for component in EVALUATION_COMPONENTS:
            for name, expected_hash in reference[case][component].items():
                if current[case][component].get(name) != expected_hash:
                    reasons.setdefault(component, f"{name} differs in {case}")
    if "evaluation" in reasons:  # a scorecard's key has only the cross-model version
        reasons.setdefault("cross-model-evaluation", reasons["evaluation"])
    return reasons
