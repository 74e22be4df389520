"""What opens a window."""
