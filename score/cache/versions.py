"""Numerics versions: the part of a cache key that stands for this package's code.

A component, such as a method or the evaluation, is hashed by the syntax of every file that it can import. The lock
file maps that hash to a version, which `make certify` keeps while results stay bitwise equal. A hash that the lock
does not list is its own version, so an unchecked edit never reuses a stored result.
"""

import json
import sys
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from score.cache.fingerprint import Fingerprint
from score.cache.patches import iter_patches
from score.cache.syntax import find_import_closure, parse_module
from score.io.hashing import hash_values
from score.methods.registry import METHODS, get_builtin_name
from score.source_snapshot import PACKAGE_DIRECTORY, SOURCES_AT_IMPORT, SourceFiles

LOCK_PATH = PACKAGE_DIRECTORY / "numerics.lock"
TRAINING_ROOT = "score.runs.runner"
ROOT_MODULES = {
    "decoding": ["score.cache.image_cache"],
    "synthetic": ["score.cache.synthetic"],
    "evaluation": ["score.runs.evaluator"],
    "cross-model-evaluation": ["score.runs.evaluator"],
    "trainer": [TRAINING_ROOT],
    "custom-backbones": [TRAINING_ROOT],
} | {name: [TRAINING_ROOT, entry.module] for name, entry in METHODS.items()}
"""By component, the modules whose imports it consists of. `trainer` stands in for the methods that users write, and
`custom-backbones` for networks and weights that no built-in profile uses."""
PROCESS_ID = uuid.uuid4().hex


@dataclass(frozen=True)
class CodeVersion:
    """The code behind a cached result.

    Attributes:
        version: The value that enters cache keys.
        source_hashes: The syntax hash of each of the package's modules that the code can import.
        user_hashes: A hash of what is used of each of the user's modules.
        strings: The string constants of the user's code, any of which may name a file.
        memoized_functions: The user's functions that have an `lru_cache`.
        masked_files: The user's files that `version` covers, except for the defaults of settings unused in stage 1.
    """

    version: str
    source_hashes: dict[str, str]
    user_hashes: dict[str, str] = field(default_factory=dict)
    strings: frozenset[str] = frozenset()
    memoized_functions: tuple[Any, ...] = ()
    masked_files: frozenset[Path] = frozenset()


def read_lock() -> dict[str, dict[str, str]]:
    """Return the certified `hash` and `version` of each component."""
    return json.loads(LOCK_PATH.read_bytes())["components"]


def write_lock(versions: Mapping[str, str], sources: Mapping[str, bytes]) -> None:
    """Certify `sources` with these `versions` of the components. Each module's hash is kept to explain retraining."""
    components = {name: {"hash": hash_component(name, sources), "version": versions[name]} for name in ROOT_MODULES}
    module_hashes = hash_sources([module for modules in ROOT_MODULES.values() for module in modules], sources)
    lock = {"components": components, "modules": dict(sorted(module_hashes.items()))}
    LOCK_PATH.write_text(json.dumps(lock, indent=1) + "\n")


def find_uncertified_modules(source_hashes: Mapping[str, str]) -> list[str]:
    """Return those of the package's modules whose syntax hash is not the one in the lock file."""
    certified_hashes = json.loads(LOCK_PATH.read_bytes())["modules"]
    return [name for name, source_hash in source_hashes.items() if source_hash != certified_hashes.get(name)]


def hash_sources(root_modules: Iterable[str], sources: Mapping[str, bytes]) -> dict[str, str]:
    """Return the syntax hash of each module that `root_modules` can import."""
    return {name: parse_module(sources[name]).syntax_hash for name in find_import_closure(root_modules, sources)}


def hash_component(component: str, sources: Mapping[str, bytes]) -> str:
    """Return the hash that the lock file lists for a key of `ROOT_MODULES`."""
    class_name = METHODS[component].class_name if component in METHODS else ""
    return hash_values(component, class_name, hash_sources(ROOT_MODULES[component], sources))


def get_certified_version(component: str, sources: Mapping[str, bytes]) -> str:
    """Return a component's version from the lock file, or its hash if the lock file does not list that."""
    source_hash = hash_component(component, sources)
    entry = read_lock().get(component, {})
    return entry["version"] if entry.get("hash") == source_hash else source_hash


def find_patches(module_names: Iterable[str], sources: Mapping[str, bytes]) -> dict[str, Any]:
    """Return what differs between the loaded modules and their files, by qualified name."""
    patches: dict[str, Any] = {}
    for name in sorted(module_names):
        parsed, module = parse_module(sources[name]), sys.modules.get(name)
        if module is None:
            continue
        if parsed.syntax_hash != parse_module(SOURCES_AT_IMPORT.get(name, b"")).syntax_hash:
            # It is unknown which state of the file is loaded. A reload gives the module a new spec.
            patches[name] = PROCESS_ID, id(module.__spec__)
        else:
            patches.update(iter_patches(module, parsed.tree.body))
    return patches


def build_version(
    components: list[str], user_objects: list[Any], masked_defaults: Mapping[str, type] | None = None
) -> CodeVersion:
    """Combine the versions of `components` with the fingerprint of any code of the user's."""
    sources = SourceFiles(PACKAGE_DIRECTORY)
    root_modules = [module for component in components for module in ROOT_MODULES[component]]
    fingerprint = Fingerprint(user_objects, masked_defaults)

    # The user's code may call parts of the package beyond the trainer, such as a built-in method that it extends.
    extra_modules = fingerprint.package_modules - find_import_closure(root_modules, sources)
    for name, entry in METHODS.items():
        if extra_modules and (method_modules := extra_modules & find_import_closure([entry.module], sources)):
            components = [*components, name]
            extra_modules -= method_modules
    versions = [version for name in components if (version := get_certified_version(name, sources))]
    if extra_modules:
        versions.append(hash_values(hash_sources(extra_modules, sources)))

    source_hashes = hash_sources([*root_modules, *fingerprint.package_modules], sources)
    if patches := find_patches(source_hashes, sources):
        fingerprint = Fingerprint([*user_objects, patches], masked_defaults)
    if user_objects or patches:
        versions.append(fingerprint.digest)
    return CodeVersion(
        versions[0] if len(versions) == 1 else hash_values(versions),
        source_hashes,
        fingerprint.module_hashes | dict.fromkeys(patches, fingerprint.digest),
        frozenset(fingerprint.strings),
        tuple(fingerprint.memoized_functions),
        frozenset(fingerprint.masked_files),
    )


def get_version(component: str) -> str:
    """Return the version of decoding, of the synthetic datasets or of evaluation, as this process runs it."""
    return build_version([component], []).version


def get_evaluation_code() -> dict[str, str]:
    """Return the versions of the code that computes scores from trained weights, by component."""
    return {component: get_version(component) for component in ("decoding", "evaluation")}


def get_training_version(method_class: Any, is_custom_backbone: bool, builders: Iterable[Any] = ()) -> CodeVersion:
    """Return the version of the code that trains a method.

    Args:
        method_class: A built-in method, or one of the user's.
        is_custom_backbone: Whether the network, or its initial weights, are other than a built-in profile's.
        builders: The user's functions that build the backbone.

    Returns:
        The version, with the hashes that explain a later change of it.
    """
    builtin_name = get_builtin_name(method_class)
    components = [builtin_name or "trainer"]
    if is_custom_backbone:
        components.append("custom-backbones")
    user_objects = [*builders] if builtin_name else [method_class, *builders]
    return build_version(components, user_objects, method_class.get_later_default_owners())
