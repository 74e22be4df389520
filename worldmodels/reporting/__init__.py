"""The HTML report: measurements, advice, and the page."""
