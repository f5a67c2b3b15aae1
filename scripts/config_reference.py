"""Print docs/config-reference.md from the schema."""

import json
from itertools import groupby
from typing import Literal, get_args, get_origin

from lmtrain.config.resolution import AUTO_PLACEHOLDERS
from lmtrain.config.schema import FIELDS, KEY_CONDITIONS, RegistryChoice
from lmtrain.config.validation import KEY_DEPENDENCIES


def format_row(key: str) -> str:
    field = FIELDS[key]
    description = " ".join((field.description or "").split())
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    choices = next(
        (item.registry for item in field.metadata if isinstance(item, RegistryChoice)), choices
    )
    if choices:
        description += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    if condition := KEY_CONDITIONS.get(key):
        description += f" Only with `{condition.key}: {'` or `'.join(condition.values)}`."
    if key in AUTO_PLACEHOLDERS:
        description += " `auto` [fits it to the text](own-text.md#fitted-settings)."
    if dependency := KEY_DEPENDENCIES.get(key):
        description += f" Applies only {dependency.description}."
    if field.default_factory:
        default = "derived"
    elif field.default is None:
        default = "unset"
    else:
        default = "`" + json.dumps(field.default).strip('"') + "`"
    return f"| `{key}` | {default} | {description} |"


print("# Config reference\n")
print("Generated from the schema by `python scripts/config_reference.py`.")
print("[Configs](configs.md) explains files and overrides.")
for section, keys in groupby(FIELDS, lambda key: key.rpartition(".")[0]):
    print(f"\n## {section or 'Top level'}\n\n| key | default | meaning |\n| --- | --- | --- |")
    print("\n".join(map(format_row, keys)))
