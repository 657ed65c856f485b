from functools import partial

from aioloader.mindspore import MindDataset
from benchmarks.loaders.mindspore_like import open_with

open_loader = partial(open_with, MindDataset)
