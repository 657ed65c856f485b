"""What the classes that make up ``TrainerMixin`` share."""

from typing import TYPE_CHECKING, Any

IGNORED_LABEL = -100
"""The label that transformers' losses leave out."""

# The mixins come before Trainer in a user's class, and so may use any of its members. A base of
# Any tells the type checker that, and a real Trainer as the base would fix the order of the bases.
if TYPE_CHECKING:
    BeforeTrainer = Any
else:
    BeforeTrainer = object
