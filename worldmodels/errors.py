"""The one exception that users are meant to see."""


class WorldModelsError(Exception):
    """A problem the user can fix. The message names the cause and the fix."""
