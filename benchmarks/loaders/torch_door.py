from functools import partial

from aioloader.torch import DataLoader
from benchmarks.loaders.torch_like import open_with

open_loader = partial(open_with, DataLoader)
