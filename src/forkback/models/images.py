"""Making an image one that every provider accepts."""

from io import BytesIO
from typing import TYPE_CHECKING
from zlib import crc32

from forkback.trace.messages import Image, Text

if TYPE_CHECKING:
    import PIL.Image

_MAX_SIDE = 2000
"""Claude's limit once a request has over 20 images. Scaling only then would lose the cache."""
MAX_BYTES = 3_750_000
"""Five million as base64, the least that a provider takes."""
_PNG_START = b"\x89PNG\r\n\x1a\n"
_READ = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


def fit_image(image: Image, *, takes_webp: bool = True) -> Image | Text:
    import PIL.Image  # A conversation with no image is spared this import.

    sent_as_they_are = ("PNG", "JPEG", "WEBP") if takes_webp else ("PNG", "JPEG")
    try:
        with PIL.Image.open(BytesIO(image.data), formats=_READ) as picture:
            is_small = max(picture.size) <= _MAX_SIDE and len(image.data) <= MAX_BYTES
            if is_small and (kind := picture.format or "") in sent_as_they_are:
                return Image(PIL.Image.MIME[kind], image.data)
            return _scaled(picture)
    except PIL.UnidentifiedImageError:
        # The server may know the format, and it says so if it does not.
        sound = _without_damaged_chunks(image)
        return image if sound == image else fit_image(sound)
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        return Text(f"[An image was left out here, because it cannot be read: {error}]")


def _without_damaged_chunks(image: Image) -> Image:
    """Viewers skip a PNG's optional chunks if their checksums are wrong, but servers may not."""
    if not image.data.startswith(_PNG_START):
        return image
    chunks, file = [_PNG_START], BytesIO(image.data.removeprefix(_PNG_START))
    while size := file.read(4):
        body, checksum = file.read(4 + int.from_bytes(size)), file.read(4)
        if not (checksum and body[:1].islower()) or crc32(body) == int.from_bytes(checksum):
            chunks += size, body, checksum
    return Image(image.media_type, b"".join(chunks))


def _scaled(picture: "PIL.Image.Image") -> Image:
    """PNG keeps the text of a screenshot sharp. JPEG is for what would be too large as that."""
    from PIL.ImageOps import exif_transpose

    is_photo = picture.format == "JPEG"
    picture = exif_transpose(picture).convert("RGBA" if picture.has_transparency_data else "RGB")
    picture.thumbnail((_MAX_SIDE, _MAX_SIDE))
    if not is_photo:
        picture.save(png := BytesIO(), "PNG")
        if png.tell() <= MAX_BYTES:
            return Image("image/png", png.getvalue())
    picture.convert("RGB").save(jpeg := BytesIO(), "JPEG", quality=85)
    return Image("image/jpeg", jpeg.getvalue())
