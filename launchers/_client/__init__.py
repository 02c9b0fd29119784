"""Acts on a run from any terminal or program."""
