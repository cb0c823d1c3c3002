"""Builds and runs baseline.cpp."""

import os
import subprocess
import sys
from pathlib import Path

from stressd.api import Kernel
from stressd.gpu.cuda import compile_source
from stressd.protocol import ENVIRONMENT
from stressd.supervisor.host import Host


class Baselines:
    def __init__(self, folder: Path, gpu: str, seconds: float) -> None:
        self._folder, self._seconds = folder, seconds
        query = [
            "nvidia-smi",
            f"--id={gpu}",
            "--query-gpu=uuid,compute_cap",
            "--format=csv,noheader",
        ]
        self._uuid, capability = _output(query).strip().split(", ")
        self._architecture = int(capability.replace(".", ""))
        source = Path(__file__).with_name("baseline.cpp")
        _output(
            ["nvcc", "-O3", "-std=c++17", str(source), "-lcuda", "-o", str(folder / "baseline")]
        )

    def rate(self, mode: str, lanes: int, *numbers: int, kernel: Kernel | None = None) -> float:
        environment = {**ENVIRONMENT, **os.environ}
        environment["CUDA_VISIBLE_DEVICES"] = self._uuid
        if kernel:
            cubin = self._folder / f"{kernel.source.stem}.cubin"
            if not cubin.exists():
                cubin.write_bytes(compile_source(kernel.source, self._architecture))
            environment["CUBIN"] = str(cubin)
        words = (
            self._folder / "baseline",
            self._seconds,
            mode,
            Host().usable_cores(),
            lanes,
            *numbers,
        )
        return float(_output([str(word) for word in words], environment))


def _output(command: list[str], environment: dict[str, str] | None = None) -> str:
    try:
        return subprocess.check_output(command, env=environment, text=True, timeout=600)
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(f"the benchmarks need an NVIDIA GPU, nvidia-smi and nvcc: {error}")
