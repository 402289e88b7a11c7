"""A text file reads the same in every Unicode encoding, and with every kind of line end."""

import pytest

from splitflash.errors import SetupError
from splitflash.textfile import read_text

BOM = "\ufeff"
ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.fixture
def read_bytes(tmp_path):
    def read(data):
        file = tmp_path / "a.txt"
        file.write_bytes(data)
        return read_text(file)

    return read


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=["LF", "CRLF", "CR"])
@pytest.mark.parametrize("bom", ["", BOM], ids=["no BOM", "BOM"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_form_gives_the_same_text(read_bytes, encoding, bom, line_end):
    text = "café\n\n日本 😀\n"
    saved = bom + text.replace("\n", line_end)
    assert read_bytes(saved.encode(encoding)) == text


@pytest.mark.parametrize("text", ["", "a", "ab", "abc", "é", "aé", "a日"])
@pytest.mark.parametrize("bom", ["", BOM], ids=["no BOM", "BOM"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_file_of_a_few_bytes_is_read(read_bytes, encoding, bom, text):
    assert read_bytes((bom + text).encode(encoding)) == text


@pytest.mark.parametrize(
    ("data", "line_number"),
    [
        (b"\xe9", 1),
        ("one\ntwo\ncafé\n".encode("latin-1"), 3),
        ("one\r\n“two”\r\n".encode("cp1252"), 2),
        (BOM.encode() + b"one\n\xe9", 2),
    ],
)
def test_a_file_that_is_not_unicode_is_refused_with_its_line(read_bytes, data, line_number):
    with pytest.raises(SetupError, match=f"a.txt, line {line_number}: not Unicode"):
        read_bytes(data)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SetupError, match=r"cannot read .*missing\.txt: No such file"):
        read_text(tmp_path / "missing.txt")
