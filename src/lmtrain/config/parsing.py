"""Find config files, and parse YAML and `key=value` overrides into settings by dotted key.

Values stay strings until the schema converts them. YAML's implicit typing would read 1e-4 as a
string, 010 as 8, and a directory named no as false.
"""

import difflib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_origin

import yaml

from lmtrain.config.schema import FIELDS, SECTIONS
from lmtrain.errors import InputError
from lmtrain.utils.files import read_text

_MAX_CHARACTER_COUNT = 65_536
_MAX_NESTING_DEPTH = 8
_MAX_ALIAS_COUNT = 100
_COMMAND_LINE = "command line"
_CONFIG_DICTIONARY = "config dictionary"
_MIN_TYPO_SIMILARITY = 0.85
_NULL_LITERALS = ("null", "Null", "NULL", "~")
# Flags of the original Transformer-XL whose equivalent key is not the most similar in spelling.
_KEYS_BY_ORIGINAL_FLAG = {
    "adaptive": "model.cutoffs",
    "dataset": "data.source",
    "eval_tgt_len": "eval.bptt",
    "fp16": "train.precision",
    "max_eval_steps": "eval.max_steps",
    "multi_gpu": "train.devices",
    "optim": "optimizer.kind",
    "tgt_len": "train.bptt",
}
# A wheel has the directory inside the package; a checkout has it at the repository root.
_BUNDLED_DIRECTORY = Path(__file__).parents[1] / "configs"
if not _BUNDLED_DIRECTORY.is_dir():
    _BUNDLED_DIRECTORY = Path(__file__).parents[3] / "configs"


class Setting(NamedTuple):
    value: Any
    origin: str
    """Where the value was set, such as a file and line, for error messages."""


Settings = dict[str, Setting]


def list_bundled_configs() -> dict[str, Path]:
    paths = sorted(_BUNDLED_DIRECTORY.glob("*.yaml"), key=lambda path: path.stem)
    return {path.name: path for path in paths}


def find_bundled_config(name: str) -> Path:
    configs = list_bundled_configs()
    path = configs.get(f"{name.removesuffix('.yaml')}.yaml")
    if path is None:
        raise InputError(f"config not found: {name}. The bundled configs are {', '.join(configs)}")
    return path


def parse_config_file(path: Path, display_name: str) -> Settings:
    root = _compose_yaml(_read_config_text(path), display_name)
    return {} if root is None else _collect_settings(_iterate_entries(root, display_name))


def parse_config_mapping(mapping: Mapping[str, object]) -> Settings:
    """Parse a dictionary with nested or dotted keys, and the values that a YAML file would have."""
    return _collect_settings(_iterate_mapping_entries(mapping))


def _iterate_mapping_entries(
    mapping: Mapping[str, object], prefix: str = ""
) -> Iterator[tuple[str, Setting]]:
    for name, value in mapping.items():
        key = f"{prefix}{name}"
        if key in SECTIONS and isinstance(value, Mapping | None):
            yield from _iterate_mapping_entries(value or {}, prefix=f"{key}.")
            continue
        _validate_key(key, _CONFIG_DICTIONARY)
        if isinstance(value, Mapping):
            raise InputError(f"{_CONFIG_DICTIONARY}: {key} must be a value, got nested settings")
        # As strings, so that the schema converts them as it does a file's: True is not 1.
        if isinstance(value, list | tuple):
            value = list(map(str, value))
        elif value is not None:
            value = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        yield key, Setting(value, _CONFIG_DICTIONARY)


def parse_overrides(overrides: Iterable[str]) -> Settings:
    return _collect_settings(map(_parse_override, overrides))


def _parse_override(override: str) -> tuple[str, Setting]:
    key, _, text = (part.strip() for part in override.partition("="))
    if not text:
        raise InputError(f"{_COMMAND_LINE}: expected key=value, without spaces, got '{override}'")
    _validate_key(key, _COMMAND_LINE)
    value: Any = None if text in _NULL_LITERALS else text
    if get_origin(FIELDS[key].annotation) is list:
        node = _compose_yaml(text, f"'{override}'")
        value = _parse_value(node, key, _COMMAND_LINE) if node else value
    return key, Setting(value, _COMMAND_LINE)


def _read_config_text(path: Path) -> str:
    text = ""
    for chunk in read_text(path, error_hint="Save the config as UTF-8."):
        text += chunk
        if len(text) > _MAX_CHARACTER_COUNT:
            raise InputError(
                f"{path} is too large for a config: the limit is {_MAX_CHARACTER_COUNT:,} "
                "characters. If it is the training text, pass it as data.source"
            )
    # Indentation copied from a web page has no-break spaces, which YAML reads as part of the key.
    return re.sub(r"(?m)^[ \xa0]+|(?<=:)\xa0+", lambda match: " " * len(match[0]), text)


def _compose_yaml(text: str, display_name: str) -> yaml.Node | None:
    try:
        _validate_yaml_limits(text, display_name)
        root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        raise InputError(_format_yaml_error(error, text, display_name)) from None
    except yaml.YAMLError as error:
        raise InputError(f"{display_name}: not valid YAML: {str(error).splitlines()[0]}") from None
    return root


def _validate_yaml_limits(text: str, display_name: str) -> None:
    depth = alias_count = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        alias_count += isinstance(event, yaml.AliasEvent)
        if depth > _MAX_NESTING_DEPTH:
            raise InputError(
                f"{display_name}: nesting is limited to {_MAX_NESTING_DEPTH} levels. Flatten it"
            )
        if alias_count > _MAX_ALIAS_COUNT:
            raise InputError(
                f"{display_name}: the limit is {_MAX_ALIAS_COUNT} aliases. Inline their values"
            )


def _format_yaml_error(error: yaml.MarkedYAMLError, text: str, display_name: str) -> str:
    if not error.problem_mark:
        return f"{display_name}: not valid YAML: {error.problem}"
    error_line_number = error.problem_mark.line + 1
    for line_number, line in enumerate(text.split("\n")[:error_line_number], start=1):
        origin = f"{display_name}, line {line_number}"
        if re.match(r"\s*(```|~~~)", line):
            return f"{origin}: a code fence is not YAML. Delete that line, and any other fence"
        if "\t" in line and line_number == error_line_number:
            return f"{origin}: YAML does not allow a tab here. Use spaces"
    return f"{display_name}, line {error_line_number}: not valid YAML: {error.problem}"


def _iterate_entries(
    node: yaml.Node, display_name: str, prefix: str = ""
) -> Iterator[tuple[str, Setting]]:
    """Yield each key of the mapping `node`, and each section, so that duplicates are detected."""
    if not isinstance(node, yaml.MappingNode):
        line_number = node.start_mark.line + 1
        raise InputError(f"{display_name}, line {line_number}: expected `key: value` lines")
    for key_node, value_node in node.value:
        origin = f"{display_name}, line {key_node.start_mark.line + 1}"
        if not isinstance(key_node, yaml.ScalarNode):
            raise InputError(f"{origin}: a key must be a name, got a {key_node.id}")
        key = prefix + key_node.value
        if key in SECTIONS:
            yield key, Setting(None, origin)
            if not _is_null(value_node):
                yield from _iterate_entries(value_node, display_name, prefix=f"{key}.")
        else:
            _validate_key(key, origin)
            yield key, Setting(_parse_value(value_node, key, origin), origin)


def _collect_settings(entries: Iterable[tuple[str, Setting]]) -> Settings:
    settings: Settings = {}
    for key, setting in entries:
        if key in settings:
            raise InputError(f"{setting.origin}: duplicate key {key}")
        settings[key] = setting
    return {key: setting for key, setting in settings.items() if key not in SECTIONS}


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _parse_value(node: yaml.Node, key: str, origin: str) -> str | list[str] | None:
    if isinstance(node, yaml.ScalarNode):
        return None if _is_null(node) else str(node.value)
    if all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    raise InputError(f"{origin}: {key} must be a value, got nested settings")


def _validate_key(key: str, origin: str) -> None:
    if key in FIELDS:
        return
    if key in SECTIONS:
        example = next(valid_key for valid_key in FIELDS if valid_key.startswith(f"{key}."))
        raise InputError(f"{origin}: {key} is a section. Set one of its keys, such as {example}")
    section, _, name = key.rpartition(".")
    sibling_names = [_strip_section(other) for other in FIELDS if other.startswith(f"{section}.")]
    if matches := difflib.get_close_matches(name, sibling_names, 1, _MIN_TYPO_SIMILARITY):
        raise InputError(
            f"{origin}: unknown key {key}. The nearest valid key is {section}.{matches[0]}"
        )
    candidates = [valid_key for valid_key in FIELDS if _strip_section(valid_key) == name]
    if candidates:
        error_hint = f"Did you mean {' or '.join(candidates)}?"
    elif name in _KEYS_BY_ORIGINAL_FLAG:
        error_hint = f"The equivalent key is {_KEYS_BY_ORIGINAL_FLAG[name]}"
    else:
        valid_keys = [*FIELDS, *sorted(SECTIONS)]
        nearest_key = max(valid_keys, key=lambda valid_key: _compute_similarity(key, valid_key))
        error_hint = f"The nearest valid key is {nearest_key}"
    problem = f"{key} has a wrong or missing section" if candidates else f"unknown key {key}"
    raise InputError(f"{origin}: {problem}. {error_hint}")


def _strip_section(key: str) -> str:
    return key.rpartition(".")[2]


def _compute_similarity(key: str, valid_key: str) -> float:
    pairs = ((key, valid_key), (_strip_section(key), _strip_section(valid_key)))
    return sum(difflib.SequenceMatcher(None, a.lower(), b).ratio() for a, b in pairs)
