"""Gathers the settings: defaults, then the profile, then a TOML file, then flags."""

import importlib.resources
import os
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from stressd.catalog import Catalog
from stressd.errors import UsageError, unknown
from stressd.options import Option, options_of
from stressd.settings import Selection, Settings, parse_names

FILE_BYTES_MAX = 1 << 20
_CASES = Option((), "The cases to run. By default, all.", parse=parse_names)
_FIELDS = {name.replace("sim_", "sim."): name for name in options_of(Settings)}


def core_options() -> dict[str, Option]:
    """The settings that belong to no workload, by key."""
    declared = options_of(Settings)
    return {key: declared[name] for key, name in _FIELDS.items()}


def core_values(settings: Settings) -> dict[str, Any]:
    """Their values, laid out as in a settings file."""
    values = {name: getattr(settings, name) for name in _FIELDS.values()}
    values["sim"] = {"gpus": values.pop("sim_gpus")}
    return values


def workload_options(name: str, catalog: Catalog) -> dict[str, Option]:
    declared = {"cases": _CASES} | options_of(catalog.load(name).options)
    return {f"{name}.{key}": option for key, option in declared.items()}


def profiles() -> dict[str, str]:
    """Each built-in profile's text, by name."""
    folder = importlib.resources.files("stressd.config") / "profiles"
    files = (file for file in folder.iterdir() if file.name.endswith(".toml"))
    return {file.name.removesuffix(".toml"): file.read_text("utf-8") for file in files}


def load_settings(
    catalog: Catalog,
    files: Sequence[Path] = (),
    assignments: Iterable[str] = (),
    flags: Mapping[str, object] | None = None,
) -> Settings:
    """`assignments` are the `--set` arguments, and `flags` the named flags by key."""
    values: dict[str, Any] = {}
    for file in files:
        try:
            values |= _convert(_read(file), catalog)
        except UsageError as error:
            raise UsageError(f"{file}: {error}") from None
    values |= _convert(dict(map(_split, assignments)), catalog)
    values |= _convert(flags or {}, catalog)
    profile, known = values.get("profile", Settings.profile), profiles()
    if profile not in known:
        raise unknown("profile", profile, known)
    values = _convert(tomllib.loads(known[profile]), catalog) | values

    if values["workloads"] == ("all",):
        values["workloads"] = tuple(catalog.targets)
    selections = {name: _select(name, values, catalog) for name in values["workloads"]}
    core = {_FIELDS[key]: value for key, value in values.items() if key in _FIELDS}
    settings = Settings(**core, selections=selections)
    _check_faults(settings, catalog)
    if settings.report and os.path.realpath(settings.report) in map(os.path.realpath, files):
        raise UsageError(f"the report would overwrite the settings in {settings.report}")
    return settings


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(FILE_BYTES_MAX + 1)
        if len(data) > FILE_BYTES_MAX:
            raise UsageError(f"a settings file may have at most {FILE_BYTES_MAX >> 20} MiB")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError("is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f'is not valid TOML: {error}; text needs quotes, as in "1h"') from None


def _split(assignment: str) -> tuple[str, object]:
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals:
        raise UsageError(f"--set takes key=value, not {assignment[:80]!r}")
    if not text.startswith(("[", '"', "'")):
        return key, text
    try:
        return key, tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return key, text


def _convert(document: Mapping[str, object], catalog: Catalog) -> dict[str, Any]:
    """Typed values, by dotted key."""
    flat: dict[str, object] = {}
    for key, value in document.items():
        if isinstance(value, dict) and key not in _FIELDS:
            if key != "sim" and key not in catalog.targets:
                raise unknown("table", key, ["sim", *catalog.targets])
            flat |= {f"{key}.{inner}": item for inner, item in value.items()}
        else:
            flat[key] = value
    return {key: _find(key, catalog).convert(key, value) for key, value in flat.items()}


def _find(key: str, catalog: Catalog) -> Option:
    options, table = core_options(), key.partition(".")[0]
    if table in catalog.targets:
        options |= workload_options(table, catalog)
    if key in options:
        return options[key]
    if (bare := key.partition(".")[2]) in _FIELDS:
        raise UsageError(f"unknown setting {key!r}; {bare!r} belongs above the first [table]")
    for name in catalog.targets:
        try:
            options |= workload_options(name, catalog)
        except UsageError:
            continue  # a broken plug-in has no keys to suggest
    raise unknown("setting", key, options)


def _select(name: str, values: Mapping[str, Any], catalog: Catalog) -> Selection:
    workload, prefix = catalog.load(name), f"{name}."
    given = {key.removeprefix(prefix): v for key, v in values.items() if key.startswith(prefix)}
    every = tuple(case.name for case in workload.cases)
    cases = given.pop("cases", every)
    for case in cases:
        if case not in every:
            raise unknown(f"{name} case", case, every)
    return Selection(workload, catalog.targets[name], cases, given)


def _check_faults(settings: Settings, catalog: Catalog) -> None:
    for fault in settings.inject:
        if fault.workload and fault.workload not in settings.selections:
            catalog.load(fault.workload)
            raise UsageError(f"a fault names {fault.workload}, which this run does not select")
        names = [fault.workload] if fault.workload else settings.selections
        cases = [case for name in names for case in settings.selections[name].cases]
        if fault.case and fault.case not in cases:
            raise unknown("selected case", fault.case, cases)
        if settings.duration and fault.after_seconds >= settings.duration:
            raise UsageError(f"the {fault.kind} fault would come after the end of the run")
