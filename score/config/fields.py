"""Typed and bounded attrs fields, which validate the trainer's and a method's settings, profiles and params.yaml."""

import math
from collections.abc import Mapping
from functools import partial
from numbers import Integral, Real
from os import PathLike
from types import UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

import attrs

from score.errors import ScoreError, check_choice

TYPE_DESCRIPTIONS = {
    str: "a string",
    bool: "true or false",
    int: "an integer",
    float: "a number",
    list: "a list",
    dict: "a mapping",
}


class Setting(NamedTuple):
    """The declaration of a setting. The fields are the arguments of `setting`."""

    default: Any
    about: str = ""
    low: float = 0
    high: float = math.inf
    later: bool = False
    neutral: Any = None

    def check_bounds(self, instance: object, field: attrs.Attribute, value: Any) -> None:
        """Check that a number is between `low` and `high`. This is an attrs validator."""
        if type(value) in (int, float) and not self.low <= value <= self.high:
            bounds = f"between {self.low} and {self.high}"
            if self.high == math.inf:
                bounds = f"at least {self.low}"
            elif self.low == -math.inf:
                bounds = f"at most {self.high}"
            raise ScoreError(f"{field.name} must be {bounds}, not {value}.")


def setting(
    default: Any, about: str, low: float | None = None, high: float = math.inf, later: bool = False, neutral: Any = None
) -> Any:
    """Declare a setting as a class attribute.

    Args:
        default: The default value.
        about: The description, which `python -m score settings` prints.
        low: The minimum of a number. By default 0, or no minimum if `default` is negative.
        high: The maximum of a number.
        later: Whether the setting is unused in stage 1, so that runs that differ only in it share that stage.
        neutral: For a setting that is added to existing code, the value that reproduces the earlier behavior. With
            this value the setting stays out of cache keys.

    Returns:
        The declaration, which the class replaces with the default value.
    """
    if low is None:
        low = -math.inf if isinstance(default, int | float) and default < 0 else 0
    return Setting(default, about, low, high, later, neutral)


def parse_scalar(field_type: type, value: Any) -> Any:
    """Convert a value to str, bool, int or float. Strings, as given on the command line, are parsed.

    Args:
        field_type: The target type.
        value: The value to convert.

    Returns:
        The converted value, or None if it has an incompatible type or is not finite.
    """
    if field_type is str:
        return str(value) if isinstance(value, str | PathLike) else None
    if field_type is bool:
        return {"true": True, "false": False}.get(str(value).lower())
    number_type = Integral if field_type is int else Real
    if isinstance(value, bool) or not isinstance(value, str | number_type):
        return None
    try:
        number = field_type(value)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def convert_value(name: str, field_type: Any, value: Any) -> Any:
    """Convert a value to the type of an annotation.

    Args:
        name: The field's name, for error messages.
        field_type: A scalar type, `Any`, a `Literal`, a union of a scalar type and a `Literal`, or a list or a dict
            of these.
        value: The value to convert.

    Returns:
        The converted value.

    Raises:
        ScoreError: If the value cannot be converted.
    """
    if field_type is Any:
        return value
    origin = get_origin(field_type)
    type_arguments = get_args(field_type)
    if origin is Literal:
        check_choice(name, value, type_arguments)
        return value
    if origin in (Union, UnionType):  # a number or a keyword, such as `float | Literal["adaptive"]`
        if value in get_args(type_arguments[1]):
            return value
        return convert_value(name, type_arguments[0], value)
    if origin is list and isinstance(value, list | tuple):
        return [convert_value(name, type_arguments[0], item) for item in value]
    if origin is dict and isinstance(value, Mapping):
        return {str(key): convert_value(f"{name}.{key}", type_arguments[1], item) for key, item in value.items()}
    scalar = None if origin else parse_scalar(field_type, value)
    if scalar is None:
        raise ScoreError(f"{name} must be {TYPE_DESCRIPTIONS[origin or field_type]}, not {value!r}.")
    return scalar


def add_validators(cls: type, fields: list[attrs.Attribute]) -> list[attrs.Attribute]:
    """Give each field a type converter and a bounds check. This is an attrs `field_transformer`.

    Args:
        cls: The class that is being defined.
        fields: Its fields. A default may be a plain value or the result of `setting`.

    Returns:
        The fields with plain defaults, and with `about`, `later` and `neutral` as metadata.
    """
    validated_fields = []
    for field in fields:
        declaration = field.default if isinstance(field.default, Setting) else Setting(field.default)
        validated_field = field.evolve(
            default=declaration.default,
            converter=partial(convert_value, field.name, field.type),
            validator=declaration.check_bounds,
            metadata={"about": declaration.about, "later": declaration.later, "neutral": declaration.neutral},
        )
        validated_fields.append(validated_field)
    return validated_fields


def build_validated[T](cls: type[T], values: Mapping[str, Any], field_label: str = "setting") -> T:
    """Instantiate an attrs class that uses `add_validators`.

    Args:
        cls: The class.
        values: Values by field name. The other fields keep their defaults.
        field_label: What error messages call a field, such as "setting" or "key".

    Returns:
        The instance.

    Raises:
        ScoreError: If a name is unknown, or a value has the wrong type or is out of bounds. It names the field.
    """
    for name in values:
        check_choice(field_label, name, attrs.fields_dict(cls))  # type: ignore[arg-type]
    try:
        return cls(**values)
    except ScoreError as error:
        if str(error).startswith("Unknown"):  # the message of `check_choice` is a complete sentence already
            raise
        raise ScoreError(f"The {field_label} {error}") from None
