"""pygame: a surface's pixels are state, since an environment may draw over what it drew before."""

from __future__ import annotations

from typing import Any

import pygame  # type: ignore[import-not-found,unused-ignore]

from rewriter.plugin import Disposable, Host, Parts, Recipe, TypeHandler


def install(host: Host) -> None:
    host.register(pygame.Surface, SurfaceHandler())


class SurfaceHandler(TypeHandler):
    def read(self, obj: Any) -> Parts:
        try:
            if (parent := obj.get_parent()) is not None:
                return {"parent": parent}
            palette = tuple(map(tuple, obj.get_palette())) if obj.get_bitsize() == 8 else None
            settings = {"palette": palette, "colorkey": obj.get_colorkey(), "alpha": obj.get_alpha()}
            return {"@": obj.get_buffer().raw, "pitch": obj.get_pitch(), **settings}
        except pygame.error as error:  # Its window has been closed.
            raise Disposable from error

    def write(self, obj: Any, parts: Parts) -> None:
        if "@" in parts:
            pixels, width = obj.get_buffer(), obj.get_width() * obj.get_bytesize()
            for row in range(obj.get_height()):  # Rows may be padded otherwise than they were.
                pixels.write(parts["@"][(start := row * parts["pitch"]) : start + width], row * obj.get_pitch())
            del pixels  # It locks the surface.
            if parts["palette"]:
                obj.set_palette(parts["palette"])
            obj.set_colorkey(parts["colorkey"])
            obj.set_alpha(parts["alpha"])

    def recipe(self, obj: Any) -> Recipe:
        if parent := self.read(obj).get("parent"):
            return pygame.Surface.subsurface, (parent, obj.get_offset(), obj.get_size())
        if obj is pygame.display.get_surface():
            return window, (obj.get_size(),)
        return pygame.Surface, (obj.get_size(), obj.get_flags() & pygame.SRCALPHA, obj.get_bitsize(), obj.get_masks())


def window(size: tuple[int, int]) -> Any:
    pygame.init()
    return pygame.display.set_mode(size)
