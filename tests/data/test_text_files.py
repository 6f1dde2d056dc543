import codecs
import io

import pytest

from tfrobust.core.errors import InputError
from tfrobust.data import text_files
from tfrobust.data.text_files import decode_chunks, detect_delimiter

TEXT = "café\n猫\ndog"


@pytest.mark.parametrize("chunk_bytes", [1, 3, 1000])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("byte_order_mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_decoding_is_independent_of_encoding_and_chunk_size(
    monkeypatch, byte_order_mark, encoding, newline, chunk_bytes
):
    monkeypatch.setattr(text_files, "_CHUNK_BYTES", chunk_bytes)
    content = byte_order_mark + TEXT.replace("\n", newline).encode(encoding)
    assert "".join(decode_chunks(io.BytesIO(content), "file")) == TEXT


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16-le", "utf-32"])
def test_unsupported_encoding_raises(encoding):
    with pytest.raises(InputError, match=r"labels\.csv is not UTF-8"):
        list(decode_chunks(io.BytesIO("café\ndog".encode(encoding)), "labels.csv"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.png;1,5\nb.png;2,5", ";"),
        ("file,tags\na.png,x;y\nb.png,x;z", ","),
        ("file,label,notes\na.png,cat\nb.png,dog\nc.png,cat,dim; blurry", ","),
        ("Pets, 2024\n\nfile|label\na.png|cat", "|"),
        ("file\ttags\na.png\t['x', 'y', 'z']", "\t"),
        ('file;tags\na.png;"[""x"", ""y"", ""z""]"', ";"),
        ('file,label\n"a;1.png","x|y"', ","),
        ("file\nmy photo.png", None),
        ("", None),
    ],
)
def test_detect_delimiter(text, expected):
    assert detect_delimiter(text.split("\n")) == expected
