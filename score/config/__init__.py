"""Settings and profiles. A method's own settings are declared on its class."""

from score.config.fields import build_validated, setting
from score.config.profiles import Profile, load_profile, resolve_settings
from score.config.settings import Settings

__all__ = ["Profile", "Settings", "build_validated", "load_profile", "resolve_settings", "setting"]
