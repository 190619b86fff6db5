"""Rules judge records and never import torch. To add one, write a file and list it here."""

from .base import Rule

RULES: tuple[type[Rule], ...] = ()
