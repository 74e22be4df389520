"""Builds one HTML page that needs no other file. All text is escaped."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape

import numpy as np
from PIL import Image

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff;
       max-width: 1020px; margin: 2em auto; padding: 0 1em; overflow-wrap: break-word }
h2 { margin-top: 1.8em; border-bottom: 1px solid #ddd }
img { max-width: 100% }
table { border-collapse: collapse; display: block; overflow-x: auto }
th, td { text-align: left; padding: 0.15em 1.2em 0.15em 0; vertical-align: top }
tr { border-bottom: 1px solid #eee }
.notice { border-left: 4px solid #d9822b; background: #fdf5ea; padding: 0.5em 1em }
.gallery { display: grid; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)); gap: 8px }
.gallery figure { margin: 0; font-size: 13px }
.gallery img { width: 100%; image-rendering: pixelated }
"""


class Page:
    def __init__(self, title: str) -> None:
        self._title, self._parts = escape(title), list[str]()

    def heading(self, text: str) -> None:
        self._parts.append(f"<h2>{escape(text)}</h2>")

    def text(self, text: str) -> None:
        self._parts.append(f"<p>{escape(text)}</p>")

    def notice(self, lead: str, text: str) -> None:
        self._parts.append(f'<p class="notice"><b>{escape(lead)}</b> {escape(text)}</p>')

    def image(self, png: bytes, description: str) -> None:
        self._parts.append(f"<p>{_image(png, description)}</p>")

    def gallery(self, pictures: Iterable[tuple[np.ndarray, str]]) -> None:
        """Small RGB pictures with their captions."""
        self._parts.append('<div class="gallery">')
        for picture, caption in pictures:
            Image.fromarray(picture).save(png := io.BytesIO(), "PNG")
            image = _image(png.getvalue(), caption)
            self._parts.append(
                f"<figure>{image}<figcaption>{escape(caption)}</figcaption></figure>"
            )
        self._parts.append("</div>")

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        lines = [_row("th", header), *(_row("td", row) for row in rows)]
        self._parts.append(f"<table>{''.join(lines)}</table>")

    def html(self) -> str:
        policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
        head = [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
            f"<title>{self._title}</title><style>{_STYLE}</style></head>",
            f"<body><h1>{self._title}</h1>",
        ]
        return "\n".join([*head, *self._parts, "</body></html>\n"])


def _image(png: bytes, description: str) -> str:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<img alt="{escape(description)}" src="{source}">'


def _row(tag: str, cells: Sequence[object]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"
