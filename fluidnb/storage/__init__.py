"""Saving and loading programs: one file with the structure, parameters and optimizer state."""

from fluidnb.storage.files import load, save

__all__ = ["load", "save"]
