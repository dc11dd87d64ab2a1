import pytest

from agentpool import File, RunError
from agentpool.decoding import decode_text
from agentpool.events import PlanEntry
from agentpool.messages import FileChange, ToolResult


@pytest.mark.parametrize("text", ["", "a", "\x1b[1m\x07bold", "thé"])
def test_valid_utf_8_is_text_however_short_or_odd(text):
    assert decode_text(text.encode()) == (text, None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_unicode_is_read_with_or_without_a_byte_order_mark(encoding):
    text = "Please send the order of green tea today."
    assert decode_text(text.encode(encoding)) == (text, None)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "price: £5"),
        ("cp1252", "SHOP_CITY=Tromsø"),
        ("cp1252", "naïve résumé"),
        ("cp1252", "name;price\nCrème brûlée;5 €"),
        ("cp1253", "όνομα;πόλη\nΓιώργος;Αθήνα"),  # noqa: RUF001
        ("cp1256", "الاسم;المدينة\nمحمد;القاهرة"),
        ("cp932", "東京"),
        ("koi8-r", "Привет, как твои дела?"),
    ],
)
def test_a_code_page_is_read_and_reported_as_a_guess(encoding, text):
    decoded = decode_text(text.encode(encoding))
    assert decoded.text == text
    assert text.encode(encoding).decode(decoded.guessed_encoding) == text


def test_errors_and_message_parts_replace_lone_surrogates():
    broken = "a\ud83d \ud83d\ude00"
    error, change = RunError(broken), FileChange(broken, broken, broken)
    texts = [str(error), error.failure.message, change.path, change.old, change.new]
    texts += [File("text/plain", name=broken).name, ToolResult("id", "tool", broken).content, PlanEntry(broken).text]
    assert set(texts) == {"a\ufffd \U0001f600"}
