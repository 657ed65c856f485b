"""A pipeline for each of MindSpore's random transforms, on each kind of input that it takes."""

import copy

import numpy as np
from mindspore.dataset import transforms, vision


def flips():
    return [vision.RandomHorizontalFlip(), vision.VerticalFlip()]


def transform_class(name):
    return getattr(vision if hasattr(vision, name) else transforms, name)


ON_IMAGES = {
    "AutoAugment": (),
    "CutOut": (4,),
    "RandAugment": (),
    "RandomAdjustSharpness": (2.0,),
    "RandomAffine": (30,),
    "RandomApply": (flips(),),
    "RandomAutoContrast": (10.0,),
    "RandomChoice": (flips(),),
    "RandomColor": (),
    "RandomColorAdjust": (0.4, 0.4, 0.4),
    "RandomCrop": (8,),
    "RandomEqualize": (),
    "RandomHorizontalFlip": (),
    "RandomInvert": (),
    "RandomLighting": (0.5,),
    "RandomOrder": ([vision.HorizontalFlip(), vision.Crop((0, 0), 8)],),
    "RandomPosterize": ((2, 7),),
    "RandomResize": (8,),
    "RandomResizedCrop": (8,),
    "RandomRotation": (90,),
    "RandomSelectSubpolicy": ([[(flip, 0.5) for flip in flips()], [(vision.Invert(), 1)]],),
    "RandomSharpness": (),
    "RandomSolarize": ((10, 200),),
    "RandomVerticalFlip": (),
    "TrivialAugmentWide": (),
    "UniformAugment": ([*flips(), vision.Invert()],),
}
ON_PILLOW = {
    "RandomGrayscale": (0.5,),
    "RandomPerspective": (),
    **{
        name: arguments
        for name, arguments in ON_IMAGES.items()
        if hasattr(transform_class(name), "_execute_py")
    },
}
ON_BOXES = {
    "BoundingBoxAugment": (vision.RandomRotation(90), 0.5),
    "RandomCropWithBBox": (14,),
    "RandomHorizontalFlipWithBBox": (),
    "RandomResizedCropWithBBox": (8, (0.5, 1.0)),
    "RandomResizeWithBBox": (8,),
    "RandomVerticalFlipWithBBox": (),
}
ON_BATCHES = {"CutMixBatch": (vision.ImageBatchFormat.NHWC,), "MixUpBatch": (), "MixUp": (4, 1.0)}


def make(name, *arguments):
    # MindSpore's map marks the transforms that it is given as C++ or Python, so none is shared.
    return transform_class(name)(*copy.deepcopy(arguments))


def on_images(name):
    return lambda data: data.map([vision.Decode(), make(name, *ON_IMAGES[name])], "image")


def on_pillow(name):
    def operations():
        return [vision.Decode(True), make(name, *ON_PILLOW[name]), vision.ToTensor()]

    return lambda data: data.map(operations(), "image")


def on_boxes(name):
    return lambda data: decoded(data).map(make(name, *ON_BOXES[name]), ["image", "boxes"])


def on_batches(name):
    def build(data):
        data = decoded(data).map([transforms.OneHot(4), transforms.TypeCast(np.float32)], "label")
        return data.batch(4).map(make(name, *ON_BATCHES[name]), ["image", "label"])

    return build


def decoded(data):
    return data.map(vision.Decode(), "image")


CASES = {
    **{name: on_images(name) for name in ON_IMAGES},
    **{f"{name} on Pillow": on_pillow(name) for name in ON_PILLOW},
    **{name: on_boxes(name) for name in ON_BOXES},
    **{name: on_batches(name) for name in ON_BATCHES},
    "RandomCropDecodeResize": lambda data: data.map(vision.RandomCropDecodeResize(8), "image"),
    "RandomErasing": lambda data: data.map(
        [vision.Decode(), vision.ToTensor(), vision.RandomErasing()], "image"
    ),
    "Compose": lambda data: data.map(
        transforms.Compose([vision.Decode(), lambda image: image[1:], *flips()]), "image"
    ),
}
