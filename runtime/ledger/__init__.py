"""The part of a checkpoint that code writes, with no model."""
