"""The formats of gemm's products, and what cuBLASLt needs to make each."""

from typing import NamedTuple

import numpy as np

from stressd.api import (
    OUT,
    Array,
    Attribute,
    BlasAttribute,
    BlasCompute,
    BlasOperation,
    BlasStatus,
    DataType,
    Gpu,
)

from .gemm_kernels import STORED, Element

CUDA_TYPES = {
    Element.BF16: DataType.R_16BF,
    Element.FP16: DataType.R_16F,
    Element.FP32: DataType.R_32F,
    Element.FP64: DataType.R_64F,
    Element.FP8: DataType.R_8F_E4M3,
    Element.INT8: DataType.R_8I,
    Element.INT32: DataType.R_32I,
}
CANDIDATES, HEURISTIC_RESULT_WORDS = 16, 12


class Format(NamedTuple):
    name: str
    inputs: Element
    output: Element
    compute: BlasCompute
    capability: int
    """The least compute capability that has it in hardware, as 80 for 8.0."""
    duty: float = 1
    """Less for those that leave a card cooler."""


FORMATS = [
    Format("bf16", Element.BF16, Element.FP32, BlasCompute.COMPUTE_32F, 80),
    Format("fp16", Element.FP16, Element.FP32, BlasCompute.COMPUTE_32F, 70),
    Format("tf32", Element.FP32, Element.FP32, BlasCompute.COMPUTE_32F_FAST_TF32, 80),
    Format("fp32", Element.FP32, Element.FP32, BlasCompute.COMPUTE_32F, 0, duty=0.04),
    Format("fp64", Element.FP64, Element.FP64, BlasCompute.COMPUTE_64F, 0, duty=0.05),
    Format("fp8", Element.FP8, Element.FP32, BlasCompute.COMPUTE_32F, 89),
    Format("int8", Element.INT8, Element.INT32, BlasCompute.COMPUTE_32I, 75),
]


class Plan(NamedTuple):
    format: Format
    n: int
    terms: int
    """In each cell's sum."""
    operation: int
    input_layout: int
    output_layout: int
    algorithm: Array | None
    """None if cuBLAS offers none that can be trusted."""

    @property
    def flops(self) -> int:
        return 2 * self.n * self.n * self.terms

    @property
    def input_bytes(self) -> int:
        return self.n * self.terms * int(STORED[self.format.inputs].itemsize)

    @property
    def output_bytes(self) -> int:
        return self.n * self.n * int(STORED[self.format.output].itemsize)


def rows_of(gpu: Gpu, format: Format, size: int) -> int:
    """Fewer where the card is slower, so that no kernel holds the other workloads up for long."""
    large = gpu.architecture() >= 80 and gpu.attribute(Attribute.MULTIPROCESSOR_COUNT) >= 80
    weak_double = gpu.attribute(Attribute.SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO) > 4
    divisor = {"fp32": 2, "fp64": 8 if weak_double else 2}.get(format.name, 1)
    return max((size or (8192 if large else 4096)) // divisor // 128, 1) * 128


def shape_of(gpu: Gpu, format: Format, size: int, terms: int) -> tuple[int, int]:
    """By default a fast format has a square product's work, in a quarter as many cells to check."""
    n = rows_of(gpu, format, size)
    if size or terms or format.duty < 1:
        return n, max(terms // 128, 1) * 128 if terms else n
    return n // 2, 4 * n


class Planner:
    def __init__(self, gpu: Gpu, workspace_bytes: int) -> None:
        self._gpu, self.handle = gpu, gpu.get("cublasLtCreate", OUT)
        self._preference = gpu.get("cublasLtMatmulPreferenceCreate", OUT)
        limit = (
            BlasAttribute.MATMUL_PREF_MAX_WORKSPACE_BYTES,
            np.array([workspace_bytes], np.uint64),
            8,
        )
        gpu.call("cublasLtMatmulPreferenceSetAttribute", self._preference, *limit)

    def plan(self, format: Format, n: int, terms: int) -> Plan:
        gpu = self._gpu
        inputs, output = (
            gpu.get("cublasLtMatrixLayoutCreate", OUT, CUDA_TYPES[element], rows, n, rows)
            for element, rows in ((format.inputs, terms), (format.output, n))
        )
        scale = CUDA_TYPES[format.output]
        operation = gpu.get("cublasLtMatmulDescCreate", OUT, format.compute, scale)
        # A is transposed and B is not: the only arrangement that FP8 and INT8 have.
        transpose = BlasAttribute.MATMUL_DESC_TRANSA, np.array([BlasOperation.OP_T], np.int32), 4
        gpu.call("cublasLtMatmulDescSetAttribute", operation, *transpose)
        candidates = np.zeros((CANDIDATES, HEURISTIC_RESULT_WORDS), np.uint64)
        found = gpu.call(
            "cublasLtMatmulAlgoGetHeuristic",
            *(self.handle, operation, inputs, inputs, output, output, self._preference),
            *(CANDIDATES, candidates, OUT),
            allow=(BlasStatus.SUCCESS, BlasStatus.NOT_SUPPORTED, BlasStatus.ARCH_MISMATCH),
        )
        algorithm = next(filter(self._is_sound, candidates[: found.output[0]]), None)
        return Plan(format, n, terms, operation, inputs, output, algorithm)

    def _is_sound(self, algorithm: Array) -> bool:
        """Before cuBLAS 13.8, algorithm 66 can be wrong if it splits a sum: bug 6580689."""
        number, splits = (
            self._gpu.get("cublasLtMatmulAlgoConfigGetAttribute", algorithm, key, OUT, 4, None)
            for key in (BlasAttribute.ALGO_CONFIG_ID, BlasAttribute.ALGO_CONFIG_SPLITK_NUM)
        )
        return number != 66 or splits in (0, 1)
