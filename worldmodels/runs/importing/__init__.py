"""Between another tool's episodes and a recording: a first pass, and what it decides."""
