"""The base of the classes that make up ``TrainerMixin``."""

from typing import TYPE_CHECKING, Any

# They come before Trainer in a user's class, and so may use any of its members.
if TYPE_CHECKING:
    BeforeTrainer = Any
else:
    BeforeTrainer = object
