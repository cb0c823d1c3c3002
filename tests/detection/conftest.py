import sys
from pathlib import Path

# For `benchmarks`, which is not installed. Last, or the source would hide an installed wheel.
sys.path.append(str(Path(__file__).parents[2]))
