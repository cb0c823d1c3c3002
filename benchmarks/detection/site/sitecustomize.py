"""Runs at the start of each of stressd's processes, and puts the faults into its workers."""

import importlib.machinery
import importlib.util
import os
import sys
import traceback
from pathlib import Path

_HERE = Path(__file__).parent

_others = [folder for folder in sys.path if Path(folder) != _HERE]
if (_hidden := importlib.machinery.PathFinder.find_spec(__name__, _others)) and _hidden.loader:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))

if "stressd.worker" in sys.orig_argv:
    sys.path.append(str(_HERE.parents[2]))
    try:
        from benchmarks.detection import in_worker

        in_worker.install()
    except Exception:  # Python would carry on without the faults
        traceback.print_exc()
        os._exit(1)
