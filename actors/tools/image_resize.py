"""Scale images down to a size that every provider accepts."""

import base64
import io
import warnings
from collections.abc import Sequence

import msgspec
import trio
lazy from PIL import Image as PillowImage
lazy from PIL import ImageOps

from travis.actors.types.messages import Image, Message, Text, UserMessage
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.settings import Project

MAX_IMAGE_FILE_BYTES = 32 * 2**20
_MAX_UNSCALED_BYTES = 4608 * 1024 * 3 // 4  # 4.5 MiB once it is base64
_MAX_PIXELS = 8000**2  # to decode; a JPEG is decoded at a fraction of its size
# Claude's limit once a request has over 20 images, and a size at which 20 fit in its 32 MB.
_MAX_SIDE_PIXELS, _MAX_SCALED_BYTES = 2000, 2**20
Blocks = list[Text | Image]


class ImageSettings(msgspec.Struct, frozen=True, rename="camel"):
    auto_resize: bool = True


async def resize_message_images[M: Message](message: M, project: Project) -> M:
    """Return `message` with its images scaled. Raise `invalid_file` if one cannot be sent."""
    if not isinstance(message, UserMessage) or isinstance(message.content, str):
        return message
    content = await resize_images(message.content, project, strict=True)
    is_unchanged = content == message.content
    return message if is_unchanged else msgspec.structs.replace(message, content=content)


async def resize_images(content: Sequence[Text | Image], project: Project, strict: bool) -> Blocks:
    """Return `content` with its images scaled. Unless `strict`, a note replaces a bad one."""
    resized_blocks: Blocks = []
    for block in content:
        if not isinstance(block, Image):
            resized_blocks.append(block)
            continue
        try:
            should_resize = project.get("images", ImageSettings, ImageSettings()).auto_resize
            resized_blocks += await trio.to_thread.run_sync(
                _prepare_image, block, should_resize, abandon_on_cancel=True
            )
        except TravisError as error:
            if strict:
                raise
            resized_blocks.append(Text(f"[{error}]"))
    return resized_blocks


def _prepare_image(image: Image, should_resize: bool) -> Blocks:
    cause = "it is over 4.5 MiB as base64, and images.autoResize is off"
    if should_resize:
        try:
            return _scale_image(image)
        except TravisError:
            raise
        except Exception as error:  # Pillow's decoders raise many exception types
            cause = f"it is damaged ({type(error).__name__})"
    if len(image.data) * 3 // 4 > _MAX_UNSCALED_BYTES:
        raise _make_image_error(cause)
    return [image]  # a provider may read what Pillow cannot


def _make_image_error(cause: str) -> TravisError:
    return TravisError(ErrorCode.INVALID_FILE, f"An image cannot be sent: {cause}.")


def _scale_image(image: Image) -> Blocks:
    warnings.filterwarnings("ignore", module=r"PIL\.")  # about sizes and metadata
    data, pixel_limit_error = (
        base64.b64decode(image.data),
        _make_image_error("it has too many pixels"),
    )
    try:
        source = PillowImage.open(io.BytesIO(data), formats=("PNG", "JPEG", "GIF", "WEBP"))
    except PillowImage.DecompressionBombError:
        raise pixel_limit_error from None
    if max(source.size) <= _MAX_SIDE_PIXELS and len(data) <= _MAX_SCALED_BYTES:
        return [image]
    original_side = max(source.size)
    source.draft(None, (_MAX_SIDE_PIXELS, _MAX_SIDE_PIXELS))
    if source.width * source.height > _MAX_PIXELS:
        raise pixel_limit_error
    bitmap = ImageOps.exif_transpose(source)
    if bitmap.mode == "I;16":  # a plain conversion would clip it to white
        bitmap = bitmap.point(lambda value: value / 256)
    bitmap = bitmap.convert("RGBA" if bitmap.has_transparency_data else "RGB")
    max_side, image_format = _MAX_SIDE_PIXELS, "jpeg" if image.mime_type == "image/jpeg" else "png"
    bitmap.thumbnail((max_side, max_side))
    while len(data := _encode_image(bitmap, image_format)) > _MAX_SCALED_BYTES:
        max_side, image_format = (
            max(bitmap.size) * 3 // 4 if image_format == "jpeg" else max_side,
            "jpeg",
        )
        bitmap.thumbnail((max_side, max_side))
    scaled_image = Image(base64.b64encode(data).decode(), f"image/{image_format}")
    if max(bitmap.size) == original_side:
        return [scaled_image]
    return [
        scaled_image,
        Text(f"[The image is shown at {max(bitmap.size) / original_side:.1%} of its size.]"),
    ]


def _encode_image(bitmap: PillowImage.Image, image_format: str) -> bytes:
    if image_format == "jpeg" and bitmap.mode == "RGBA":
        background = PillowImage.new("RGBA", bitmap.size, "white")
        bitmap = PillowImage.alpha_composite(background, bitmap).convert("RGB")
    bitmap.save(file := io.BytesIO(), image_format, quality=85)
    return file.getvalue()
