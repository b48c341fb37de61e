"""Reads users' data files and writes prepared tensors. Nothing here knows of any one task.

readers.py -> Record (named fields) -> columns.py -> Row (text and label cells)
... a task turns rows into Examples ...
writer.py -> DATA/<split>.safetensors, described by manifest.py
"""

import ctypes
import sys
from pathlib import Path

# In a conda environment, PyPI's pyarrow would load the system's older C++ library, and conda's
# PyTorch could then no longer be imported. Whichever is loaded first serves both.
if (_library := Path(sys.prefix, "lib/libstdc++.so.6")).exists():
    ctypes.CDLL(str(_library))
