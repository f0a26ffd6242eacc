"""Turn a method's annotated class attributes into validated settings."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, ClassVar, Self

import attrs
from torch import nn

from score.config.fields import Setting, add_validators, build_validated, setting
from score.errors import ScoreError
from score.io.ownership import is_package_module

SETTING_TYPES = {"bool": bool, "int": int, "float": float, "str": str}


@lru_cache(maxsize=256)
def build_settings_class(class_name: str, fields: tuple[tuple[str, Any, Setting], ...], fields_repr: str) -> Any:
    """Build an attrs class, which takes milliseconds and is needed dozens of times in a run.

    Args:
        class_name: The name of the class.
        fields: Each setting's name, type and declaration.
        fields_repr: `repr(fields)`, by which the cache distinguishes equal values such as 1, 1.0 and True.
    """
    attributes = {name: attrs.field(default=declaration, type=field_type) for name, field_type, declaration in fields}
    return attrs.make_class(class_name, attributes, field_transformer=add_validators)


class Configurable(nn.Module):
    """A module whose annotated class attributes are settings: plain defaults, or declarations made with `setting`.

    Attributes:
        declared_settings: The declarations in this class's own body. The attributes are replaced by their defaults.
        removed_settings: The names of former settings, which saved runs and encoders may still record.
    """

    declared_settings: ClassVar[dict[str, Setting]] = {}
    removed_settings: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        removed_attributes = [("later", tuple, "later=True"), ("ranges", dict, "low=..., high=...")]
        for name, value_type, arguments in removed_attributes:
            if isinstance(vars(cls).get(name), value_type):
                raise ScoreError(
                    f"{cls.__name__}.{name}={vars(cls)[name]!r} has no effect. Remove it, and declare each of those "
                    f"settings with score.setting(default, description, {arguments})."
                )
        cls.declared_settings = {name: value for name, value in vars(cls).items() if isinstance(value, Setting)}
        for name, declaration in cls.declared_settings.items():
            setattr(cls, name, declaration.default)

    def __init__(self, **overrides: Any) -> None:
        """Validate the settings and assign each to an attribute.

        Args:
            **overrides: Values that replace the defaults, by setting name.
        """
        super().__init__()
        settings = build_validated(self.get_settings_class(), overrides)
        for name, value in attrs.asdict(settings).items():
            setattr(self, name, value)

    def get_settings(self) -> dict[str, Any]:
        """Return the value of every setting by name."""
        return {name: getattr(self, name) for name in attrs.fields_dict(self.get_settings_class())}

    @classmethod
    def migrate_settings(cls, stored_settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return a file's settings without `removed_settings`, except for any that a subclass declares again."""
        removed_names = set(cls.removed_settings) - attrs.fields_dict(cls.get_settings_class()).keys()
        return {name: value for name, value in stored_settings.items() if name not in removed_names}

    @classmethod
    def get_configurable_bases(cls) -> list[type[Self]]:
        """Return the subclasses of `Configurable` in the MRO, from the most general one to this class."""
        return [base for base in reversed(cls.__mro__) if issubclass(base, Configurable)]  # type: ignore[misc]

    @classmethod
    def get_settings_class(cls) -> Any:
        """Return an attrs class with a validated field for each setting, including the inherited ones."""
        field_types: dict[str, Any] = {}
        declarations: dict[str, Setting] = {}
        for base in cls.get_configurable_bases():
            for name, annotation in base.__annotations__.items():
                default = getattr(cls, name, None)
                if "ClassVar" in str(annotation) or type(default) not in SETTING_TYPES.values():
                    continue
                if name in base.declared_settings and not isinstance(annotation, str):
                    field_types[name] = annotation
                else:
                    field_types[name] = float if annotation in (float, "float") else type(default)
                if name in base.declared_settings:
                    declarations[name] = base.declared_settings[name]
                elif name not in declarations:
                    declarations[name] = setting(default, "")
        fields = []
        for name, field_type in field_types.items():
            declaration = declarations[name]._replace(default=getattr(cls, name))  # a subclass may change the default
            fields.append((name, field_type, declaration))
        return build_settings_class(f"{cls.__name__}Options", tuple(fields), repr(fields))

    @classmethod
    def get_later_settings(cls) -> set[str]:
        """Return the names of the settings that are unused in stage 1.

        A user's subclass might use an inherited setting in stage 1, so only its own declarations and `fusion` count.
        """
        bases = cls.get_configurable_bases() if cls.__module__.startswith("score.") else [cls]
        names = {"fusion"}
        for base in bases:
            names.update(name for name, declaration in base.declared_settings.items() if declaration.later)
        return names

    @classmethod
    def get_later_default_owners(cls) -> dict[str, type]:
        """Return the user's class that sets the default of each setting that is unused in stage 1, by setting name."""
        owners = {}
        for name in sorted(cls.get_later_settings() & attrs.fields_dict(cls.get_settings_class()).keys()):
            owner = next(base for base in cls.__mro__ if name in vars(base))
            if not is_package_module(owner.__module__):
                owners[name] = owner
        return owners
