"""The stages. Each turns the files of a run folder into another file."""
