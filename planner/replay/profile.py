"""Reading a timing profile that was saved from a worker."""

import math
from dataclasses import asdict
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from baton.runtime.errors import SettingsError
from baton.runtime.text_encoding import read_text
from baton.runtime.timing import Profile


def read_profile(path: Path) -> Profile:
    try:
        profile = TypeAdapter(Profile).validate_json(read_text(path, SettingsError))
    except ValidationError as errors:
        error = errors.errors()[0]
        raise SettingsError(
            f"{path} is not a profile ({'.'.join(map(str, error['loc'])) or 'JSON'}: "
            f"{error['msg']}); save one from /admin/workers/ID/profile"
        ) from None
    timing = profile.timing
    for name, value in asdict(timing).items():
        if not (math.isfinite(value) and value >= 0):
            raise SettingsError(f"{path}: timing.{name} is {value}; it must be 0 or more")
    if timing.step_tokens < 1 or timing.step_ms(1, 1, 1) == 0:
        raise SettingsError(f"{path}: a step must take some tokens and some time")
    return profile
