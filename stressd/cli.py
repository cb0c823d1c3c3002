"""The command line."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from stressd import __version__
from stressd.catalog import Catalog
from stressd.errors import UsageError, unknown
from stressd.outputs.listing import describe
from stressd.sources import core_options, load_settings
from stressd.supervisor.run import run as run_soak

_EPILOG = """\b
Examples:
  stressd --duration 1h                     soak every GPU for an hour
  stressd --gpus 0,2 --workloads memset     two GPUs and one workload, until Ctrl-C
  stressd --duration 10m --set memset.threads=16 --report report.json
  stressd --backend sim --duration 5s --inject corrupt
                                            see a fault caught, without a GPU
  stressd list                              the workloads, their cases and options

\b
Exit status:
  0 pass    1 the GPU or driver misbehaved    2 bad usage or settings    3 incomplete
"""
_CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


def _setting(key: str, metavar: str | None, **kind: Any) -> Callable[[Any], Any]:
    """A flag for a setting. Its text is checked where a file's would be."""
    flag, text = "--" + key.replace("_", "-"), core_options()[key].help
    return click.option(flag, key, metavar=metavar, help=text, default=None, **kind)


@click.command(epilog=_EPILOG, context_settings=_CONTEXT)
@_setting("duration", "1h")
@click.option("--config", "files", type=Path, metavar="FILE", multiple=True, help="TOML settings.")
@_setting("profile", "NAME")
@_setting("workloads", "a,b", multiple=True)
@_setting("gpus", "0,GPU-uuid", multiple=True)
@_setting("backend", "NAME")
@_setting("seed", "N")
@click.option("--set", "assignments", metavar="KEY=VALUE", multiple=True, help="Any setting.")
@_setting("fail_fast", None, is_flag=True)
@_setting("expect_gpus", "N")
@_setting("inject", "FAULT", multiple=True)
@_setting("listen", "HOST:PORT")
@_setting("report", "FILE.json")
@_setting("state_dir", "DIR")
@_setting("log_format", "FORMAT")
@click.version_option(__version__, message="stressd %(version)s")
def run(files: tuple[Path, ...], assignments: tuple[str, ...], **flags: Any) -> int:
    """Soak NVIDIA GPUs with concurrent, self-checking workloads, and give a verdict.

    Settings come from the defaults, then the profile, then --config, then flags.
    A fault's KIND is corrupt, error, fatal, hang or crash.
    """
    for key in ("workloads", "gpus"):
        flags[key] = ",".join(flags[key]) if flags[key] else None
    given = {key: value for key, value in flags.items() if value not in (None, (), False)}
    return run_soak(load_settings(Catalog(), files, assignments, given)).exit_status


@click.command("list", context_settings=_CONTEXT)
@click.argument("workloads", nargs=-1)
def list_workloads(workloads: tuple[str, ...]) -> int:
    """Describe the installed workloads, or those named, with their cases and options."""
    catalog, blocks = Catalog(), []
    for name in workloads or catalog.targets:
        try:
            blocks.append("\n".join(describe(catalog.load(name))))
        except UsageError as error:
            if workloads:
                raise
            blocks.append(str(error))
    click.echo("\n\n".join(blocks))
    return 0


COMMANDS = {"run": run, "list": list_workloads}


def dispatch(arguments: list[str]) -> int:
    """Run a command, by default `run`, and return its exit status. Raises UsageError."""
    command, name = run, "stressd [run]"
    if arguments and not arguments[0].startswith("-"):
        if arguments[0][:1].isdigit():
            raise UsageError(f"to run for {arguments[0]}, say --duration {arguments[0]}")
        if arguments[0] not in COMMANDS:
            raise unknown("command", arguments[0], COMMANDS)
        command, name, arguments = COMMANDS[arguments[0]], f"stressd {arguments[0]}", arguments[1:]
    try:
        return int(command.main(arguments, name, standalone_mode=False))
    except click.NoSuchOption as error:
        flags = [flag for parameter in command.params for flag in parameter.opts if flag[0] == "-"]
        raise unknown("flag", error.option_name, [*flags, "--help"]) from None
    except click.UsageError as error:
        raise UsageError(error.format_message()) from None
    except click.Abort:
        raise KeyboardInterrupt from None
