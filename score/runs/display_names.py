"""The labels of methods and datasets in tables and figures."""

from score.methods.registry import METHODS

DATASET_LABELS = {
    "market1501": "Market",
    "msmt17": "MSMT17",
    "cuhk03": "CUHK03",
    "ltcc": "LTCC",
    "prcc": "PRCC",
    "cuhksysu": "CUHK-SYSU",
    "duke": "DukeMTMC",
}


def get_method_label(method: str) -> str:
    """Return a built-in method's label, or the class name of one that is given as FILE.py:CLASS."""
    return METHODS[method].label if method in METHODS else method.rpartition(":")[2]


def get_column_name(dataset_name: str, protocol: str = "general") -> str:
    """Return the table column of a dataset under a protocol, such as "LTCC changed"."""
    suffix = {"general": "", "same_clothes": " same", "changed_clothes": " changed"}[protocol]
    return DATASET_LABELS.get(dataset_name, dataset_name.replace("synthetic-", "syn-")) + suffix
