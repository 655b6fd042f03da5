"""Pillow: an image's pixels lie in C, where only the image's own pickle reaches them."""

from __future__ import annotations

from typing import Any

from rewriter.plugin import Disposable, Host, Pickled, Recipe, imported


def install(host: Host) -> None:
    host.on_import("PIL.Image", lambda module: host.register(module.Image, ImageHandler()))


class ImageHandler(Pickled):
    """One that was opened and not yet decoded still has tiles. Pickling would decode it, so it goes by its file."""

    def fixed(self, obj: Any) -> object:
        return (obj.filename, obj.size) if getattr(obj, "tile", None) else super().fixed(obj)

    def recipe(self, obj: Any) -> Recipe:
        if not getattr(obj, "tile", None):
            return super().recipe(obj)
        if obj.fp is None:
            raise Disposable
        return (opened, (obj.filename, obj.tell())) if obj.filename else super().recipe(obj)


def opened(filename: str, frame: int) -> Any:
    image = imported("PIL.Image", "open")(filename)
    image.seek(frame)
    return image
