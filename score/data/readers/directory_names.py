"""Detect from their names that directories are splits, videos, cameras or tracklets, and not one per identity."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from score.labels import normalize_label

VIDEO_PATTERN = re.compile(
    r"(cam|camera|view|vid|video|clip|seq|sequence|scene|session|day|track|tracklet)[-_ ]?\d.*|c\d+(s\d+)?"
    r"|(cam|camera)[-_ ].*|.*\.(mp4|avi|mov|mkv)|\d{4}-\d\d-\d\d.*",
    re.IGNORECASE,
)
SPLIT_PATTERN = re.compile(
    r"((.*[-_. ])?(train|trainval|test|query|queries|probe|gallery|validation)|val|valid)"
    r"(ing)?(set|data|split|images|imgs)?\d*([-_. ].*)?",
    re.IGNORECASE,
)
IDENTITY_WORDS = ("person", "identity", "individual", "subject", "pid", "id", "p")
IDENTITY_NUMBER_PATTERN = re.compile(rf"(?<![a-z])(?:{'|'.join(IDENTITY_WORDS)})[-_ ]?(\d+)(?![a-z\d])")
MAX_NAME_FORMATS = 3
"""Names with more arrangements of letters and digits are random strings, whose letters do not delimit fields."""
MIN_IDENTITIES = 4
"""The smallest dataset has two training and two test identities."""


def split_names(names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Split each name into normalized fields: `001_02`, `1c2` and `Anna-Cam02` end with the field "2"."""
    formats = {re.sub(r"[^\W\d_]+", "a", re.sub(r"\d+", "0", name)) for name in names}
    field_pattern = r"\d+|[^\W\d_]+" if len(formats) <= MAX_NAME_FORMATS else r"[^\W_]+"
    return {name: tuple(re.findall(field_pattern, normalize_label(name))) for name in names}


def iter_prefix_groups(names: Sequence[str]) -> Iterator[list[str]]:
    """Yield groups of names that have the same leading fields, and whose other fields may name a tracklet.

    A prefix that all names share, as in `person_1` and `person_2`, forms no group. Nor does a first name, as in
    `anna_berg` and `anna_costa`, unless the surnames recur as systematically as `walk` and `run` would.
    """
    fields_by_name = split_names(names)
    for length in range(1, max(map(len, fields_by_name.values()))):
        groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for name, fields in fields_by_name.items():
            groups[fields[:length]].append(name)
        if len(groups) < 2:
            continue
        num_suffixes = len({fields[length:] for fields in fields_by_name.values()})
        is_grid = len(names) >= max(len(groups) * num_suffixes / 2, 1.5 * len(groups), 1.5 * num_suffixes)
        if len(groups) < MIN_IDENTITIES and not is_grid:  # such as staff_001 and visitor_002
            continue
        for prefix, group in groups.items():
            boundary = "".join(field for name in group for field in fields_by_name[name][length - 1 : length + 1])
            is_numbered = re.search(r"\d", boundary) and not set(prefix[-1:]) & set(IDENTITY_WORDS)
            if is_grid or is_numbered:
                yield group


def iter_identity_number_groups(names: Sequence[str]) -> Iterator[list[str]]:
    """Yield groups of names that state the same identity number, such as `t17_person3` and `t40_person3`."""
    groups = defaultdict(list)
    for name in names:
        if match := IDENTITY_NUMBER_PATTERN.search(normalize_label(name)):
            groups[match[1]].append(name)
    if len(groups) >= 2:
        yield from groups.values()


def find_tracklet_names(names: Sequence[str]) -> list[str]:
    """Return the names of several directories that may show one identity, or an empty list if there are none."""
    groups = [*iter_prefix_groups(names), *iter_identity_number_groups(names)]
    return next((group for group in groups if len(group) > 1), [])
