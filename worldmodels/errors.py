"""The one exception that users are meant to see."""


class WorldModelsError(Exception):
    """A problem the user can fix. The message names the cause and the fix."""


def missing_extra(extra: str, subject: str = "This") -> WorldModelsError:
    return WorldModelsError(
        f'{subject} needs the {extra} extra: pip install ".[{extra}]" in the project\'s folder.'
    )
