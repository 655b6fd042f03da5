from PIL import Image
from worlds import bare_process, carried

from rewriter.adapters import PIL


def test_images_are_saved_and_one_that_is_only_open_stays_undecoded(tmp_path):
    path = tmp_path / "grey.png"
    Image.new("L", (2, 2), 7).save(path)

    def change(world):
        world["drawn"].putpixel((0, 0), 9)
        world["later"] = Image.open(path)
        with Image.open(path) as world["closed"]:
            pass

    first, second = carried(
        bare_process(PIL), lambda: {"drawn": Image.new("L", (2, 2)), "open": Image.open(path)}, change
    )
    assert first["open"].tile and first["later"].tile
    assert [second[name].getpixel((0, 0)) for name in ("drawn", "open", "later")] == [9, 7, 7]
