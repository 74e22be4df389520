"""The presets, installed as `worldmodels.presets`."""
