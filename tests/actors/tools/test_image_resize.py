import base64
import io
import random

import pytest
from PIL import Image as PillowImage

from support import save_settings, write_files
from support.agents import PNG_BYTES, invoke_tool, open_test_agent, submit_lines
from travis.actors.types.messages import Image, extract_text, make_user_message
from travis.errors import TravisError


def encode_image(bitmap, kind, **options):
    bitmap.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def make_noise_image(side, mode="RGB"):
    return PillowImage.frombytes(
        mode, (side, side), random.Random(0).randbytes(side**2 * len(mode))
    )


def decode_result_image(content):
    (image,) = (block for block in content if isinstance(block, Image))
    data = base64.b64decode(image.data)
    bitmap = PillowImage.open(io.BytesIO(data))
    assert len(data) <= 2**20 and image.mime_type == bitmap.get_format_mimetype()
    return bitmap


async def test_prompt_image_is_rotated_and_scaled(model, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAVIS234_WORKER_LLM_MODEL", "gpt-4o")
    (exif := PillowImage.Exif())[0x0112] = 6  # EXIF orientation: rotate 90 degrees
    photo = encode_image(PillowImage.new("RGB", (4000, 3000), "red"), "jpeg", exif=exif)
    write_files(tmp_path, {"photo.jpg": photo})
    async with open_test_agent(tmp_path) as agent:
        await submit_lines(agent, "What is @photo.jpg")
        await agent.prompt(make_user_message("And", [Image(base64.b64encode(photo).decode(), "")]))
        for message in agent.session_state.messages[::2]:
            assert decode_result_image(message.content).size == (1500, 2000)
            assert "at 50.0% of its size" in extract_text(message.content)


@pytest.mark.parametrize(
    ("make", "kind", "size", "corner"),
    [
        (lambda: PillowImage.new("RGB", (2880, 180), "navy"), "PNG", (2000, 125), (0, 0, 128)),
        (lambda: PillowImage.new("P", (10, 9000)), "PNG", (2, 2000), (0, 0, 0)),
        (lambda: PillowImage.new("I;16", (4000, 2), 2**15), "PNG", (2000, 1), (128, 128, 128)),
        (lambda: make_noise_image(700, "RGBA"), "JPEG", (700, 700), None),
        (lambda: make_noise_image(1300), "JPEG", (975, 975), None),
    ],
)
async def test_tool_result_image_is_scaled_to_limits(model, tmp_path, make, kind, size, corner):
    write_files(tmp_path, {"shot.png": encode_image(make(), "png", compress_level=1)})
    async with open_test_agent(tmp_path) as agent:
        bitmap = decode_result_image((await invoke_tool(agent, "read", path="shot.png")).content)
    assert (bitmap.format, bitmap.size) == (kind, size)
    assert corner in (None, bitmap.getpixel((0, 0)))


async def test_unusable_image_error_names_the_cause(model, tmp_path):
    oversized_png = encode_image(PillowImage.new("1", (9000, 9000)), "png")
    write_files(
        tmp_path, {"corrupt.png": PNG_BYTES[:8] + bytes(2**22), "oversized.png": oversized_png}
    )
    async with open_test_agent(tmp_path) as agent:
        for name, cause in (("corrupt.png", "damaged"), ("oversized.png", "too many pixels")):
            assert cause in extract_text((await invoke_tool(agent, "read", path=name)).content)
            with pytest.raises(TravisError, match=cause):
                await submit_lines(agent, f"@{name}")
    assert not model.requests


async def test_resizing_can_be_disabled(model, tmp_path):
    save_settings(images={"autoResize": False})
    write_files(tmp_path, {"wide.png": encode_image(PillowImage.new("RGB", (3000, 10)), "png")})
    async with open_test_agent(tmp_path) as agent:
        assert decode_result_image(
            (await invoke_tool(agent, "read", path="wide.png")).content
        ).size == (3000, 10)
